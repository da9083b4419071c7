backbone: ../format1/backbone
contrastive:
  batch_size: 4
  layers: 1
  losses:
    mine: loss.py:first_column
  steps: 2
data:
  scenes:
    test: 4
    train: 6
device: cpu
hanclip:
  batch_size: 4
  epochs: 3
  layers: 1
  start_from: hyfl
hyfl:
  batch_size: 4
  epochs: 1
  layers: 1
trainer:
  save_every: 2
