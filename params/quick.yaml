# The default: generated scenes and the papers' own pretrained model, on a laptop's CPU.
# Its numbers are chosen to be quick. For data of your own start from the defaults, which docs/parameters.md lists.
name: quick
backbone: ViT-B-32-quickgelu:openai
seed: 0

data:
  root: null  # generated scenes
  scenes: {train: 128, test: 64}

benchmarks:  # as in the papers, a model is shown only what fits its context
  long: {overflow: cut}
  far: {overflow: cut}

hyfl:
  variants: 1  # every epoch has the same texts, so their frozen layers run once
  stretch: 4  # 77 positions become 248
  lift: lossless
  towers: text
  tuning: lora
  layers: 1  # adapters on the text tower's top layer; all below is encoded once
  lora_rank: 8
  batch_size: 32
  epochs: 5
  lr: 1.0e-2
  temperature: 0.03

hanclip:  # adapters on every text layer, and our alpha of 10
  variants: 1
  batch_size: 16
  epochs: 2
  lr: 2.0e-3

absence:  # likewise on every layer, since the top ones alone cannot learn it
  batch_size: 6
  steps: 36
  warmup_steps: 5
one_model: {batch_size: 2}  # each row also rehearses a long caption

meru: {batch_size: 48, steps: 120, lr: 3.0e-3, min_crop: 1}  # notebook 08 trains a tiny one from random weights

ablations:
  studies:  # changes to the default studies, so that each term acts within a few steps
    hyfl_terms:  # with the paper's weights, the long captions would have nearly all of the gradient
      set: {steps: 8, short_weight: 0.5, distill_weight: 3, cone_constant: 0.1, entailment_weight: 0.5, entropy_weight: 1000}
    hanclip_terms:  # at this temperature each term has a gradient, even at alpha 1
      set: {layers: 2, steps: 24, lr: 5.0e-3, temperature: 0.03, alpha: 1}
