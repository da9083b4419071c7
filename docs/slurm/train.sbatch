#!/bin/bash
# One model on several nodes. Every argument goes to `hyplib train`:
#   sbatch docs/slurm/train.sbatch paper/hyfl_b16 hyfl --set data.root=/datasets
# Submit it with hyplib's environment active, from a folder that all nodes see. After a stop, submit it again.
#SBATCH --job-name=hyplib
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=40
#SBATCH --mem=192G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export HF_HUB_OFFLINE=1 # `hyplib fetch` has downloaded the weights
export HYPLIB_CACHE="${HYPLIB_CACHE:-/tmp/hyplib-$UID}" # a local disk: SQLite's locks fail on network file systems

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000)) # two jobs may share a node

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${hosts%%$'\n'*}:$port" \
    -m hyplib train "$@"
