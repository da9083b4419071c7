#!/bin/bash
# A grid as a job array, one cell a job. Every argument goes to `hyplib cell`:
#   cells=$(hyplib cell paper/hanclip_ablations | wc -l)
#   sbatch --array="0-$((cells - 1))" docs/slurm/grid.sbatch paper/hanclip_ablations --set data.root=/datasets
# Submit it with hyplib's environment active, from a folder that all nodes see. After a stop, submit it again.
#SBATCH --job-name=hyplib-grid
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=10
#SBATCH --mem=48G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export HF_HUB_OFFLINE=1 # `hyplib fetch` has downloaded the weights
export HYPLIB_CACHE="${HYPLIB_CACHE:-/tmp/hyplib-$UID}" # a local disk: SQLite's locks fail on network file systems

hyplib cell "$@" "${SLURM_ARRAY_TASK_ID:?Submit this with --array.}"
