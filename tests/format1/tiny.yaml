backbone: backbone
contrastive:
  batch_size: 4
  layers: 1
  losses:
    short:
      function: loss.py:short
  steps: 2
data:
  scenes:
    test: 6
    train: 6
device: cpu
hanclip:
  batch_size: 4
  layers: 1
  steps: 6
hyfl:
  batch_size: 4
  layers: 1
  steps: 2
trainer:
  save_every: 2
