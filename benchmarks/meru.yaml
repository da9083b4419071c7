# A small MERU from random weights, beside its control, which is CLIP. A model takes a few minutes on one CPU core.
#   python benchmarks/meru_scenes.py data
#   hyplib run benchmarks/meru.yaml
name: meru
backbone: benchmarks/small_clip.json:random
notebooks: [4]
trainer: {shared_layers: null, save_every: 200}

data:
  root: data
  train: meru/train.jsonl

meru: {batch_size: 128, steps: 2000, warmup_steps: 100, lr: 1.0e-3, min_crop: 0.8}

benchmarks:
  captions: {task: retrieval, path: meru/test.jsonl}
  chains: {task: hierarchy, path: meru/test.jsonl, show: [precision, recall, tau]}

ablations:
  seeds: [0, 1, 2]
  studies:
    meru:
      question: Does MERU retrieve as well as CLIP, and does it order texts from general to specific?
      recipe: meru
      benchmarks: [captions, chains]
      cells:
        CLIP: {geometry: euclidean}
        MERU: {}
