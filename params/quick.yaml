# The default: generated scenes and a real pretrained model, on a laptop's processor.
# These values are also the defaults of every other file. docs/parameters.md lists the rest.
name: quick
backbone: google/siglip-base-patch16-224
seed: 0

data:
  root: null  # generated scenes
  scenes: {train: 128, test: 64}

hyfl:
  stretch: 2  # 64 positions become 107
  lift: lossless
  layers: 1  # adapters on the text tower's top layer; all below is encoded once
  lora_rank: 8
  batch_size: 32
  epochs: 5
  lr: 1.0e-2
  temperature: 0.03

hanclip:
  layers: 1
  lora_rank: 8
  batch_size: 32
  epochs: 4
  lr: 5.0e-3
  alpha: 1.0
