# The default: generated scenes and a real pretrained model, on a laptop's processor.
# These values are also the defaults of every other file. docs/parameters.md lists the rest.
name: quick
backbone: google/siglip-base-patch16-224
seed: 0

data:
  root: null  # generated scenes
  scenes: {train: 192, test: 96}

hyfl:
  stretch: 2  # 64 positions become 107
  lift: lossless
  layers: 2  # adapters on the text tower's top layers; all below is encoded once
  lora_rank: 8
  batch_size: 32
  epochs: 3
  lr: 2.0e-3
  temperature: 0.01

hanclip:
  layers: 2
  lora_rank: 8
  batch_size: 32
  epochs: 3
  lr: 2.0e-3
  alpha: 1.0
