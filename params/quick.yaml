# The default: generated scenes and a real pretrained model, on a laptop's processor.
# Its numbers are chosen to be quick. For data of your own start from the defaults, which docs/parameters.md lists.
name: quick
backbone: google/siglip-base-patch16-224
seed: 0

data:
  root: null  # generated scenes
  scenes: {train: 128, test: 64}

benchmarks:  # as in the papers, a model is shown only what fits its context
  long: {overflow: cut}
  far: {overflow: cut}

hyfl:
  variants: 1  # every epoch has the same texts, so their frozen layers run once
  stretch: 2  # 64 positions become 107
  lift: lossless
  layers: 1  # adapters on the text tower's top layer; all below is encoded once
  lora_rank: 8
  batch_size: 32
  epochs: 5
  lr: 1.0e-2
  temperature: 0.03

hanclip:
  variants: 1
  layers: 1
  lora_rank: 8
  batch_size: 32
  epochs: 4
  lr: 5.0e-3
  alpha: 1.0

absence:
  variants: 1
  rows: 64
  tuning: full  # turning a noun's vector round in one layer is no low-rank change
  layers: 1
  batch_size: 32
  epochs: 12
  lr: 4.0e-4
  score_weight: 0
