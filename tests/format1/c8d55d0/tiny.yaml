backbone: ../backbone
contrastive:
  batch_size: 4
  dimension: 4
  layers: 1
  steps: 2
data:
  root: ../run/scenes
device: cpu
hanclip:
  batch_size: 4
  dimension: 4
  layers: 1
  start_from: contrastive
  steps: 6
hierarchy:
  batch_size: 4
  contrast_weight: 1
  data: ../../c8d55d0/chains.jsonl
  layers: 1
  steps: 2
trainer:
  save_every: 2
