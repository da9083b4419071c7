# Which of HANCLIP's settings matter, on validation data. It shares the models of the preset `coco`.
#   hyplib fetch benchmarks/negation.yaml
#   python benchmarks/negation.py data
#   hyplib run benchmarks/hanclip.yaml --set trainer.precision=bf16
extends: negation.yaml

hanclip: {towers: text, tuning: lora, lr: 1.0e-4, alpha: 10}

ablations:
  only: [screen, alpha, full, defaults]
  seeds: [0]
  studies:
    screen:  # for the paper's own templates, run it again with --set hanclip.templates=FILE
      question: In a sixth of the steps at six times the rate, does another reading of the paper do better?
      recipe: hanclip
      benchmarks: &validation [validation-choices, validation-negated, validation-plain]
      set: {steps: 50, warmup_steps: 32, lr: 6.0e-4, alpha: 1}
      cells:
        pretrained: {recipe: pretrained}
        alpha 1: {}
        clipped features: {lift: clipped}
        raw features: {lift: raw}
        summed loss: {text_to_image_weight: 64, image_to_text_weight: 64, text_to_text_weight: 64}
        the printed rate: {lr: 3.0e-5}
        no commas: {negative_commas: false}
        alpha 10: {alpha: 10}
        "alpha 10, no commas": {alpha: 10, negative_commas: false}
        "alpha 10, the text tower in full": {alpha: 10, tuning: full, lr: 3.0e-5}
    alpha:
      question: How much angular loss do adapters need?
      recipe: hanclip
      benchmarks: *validation
      cells:
        pretrained: {recipe: pretrained}
        three times the rate: {lr: 3.0e-4}
        "control, alpha 10": {geometry: euclidean}
        "control, alpha 30": {geometry: euclidean, alpha: 30}
      sweep: {alpha: [0, 10, 20, 30, 100]}
    full:
      question: Which rate and alpha suit full tuning?
      recipe: hanclip
      benchmarks: [validation-choices, validation-negated, validation-plain, validation-cifar100]
      set: {towers: both, tuning: full, lr: 5.0e-6, alpha: 1}
      cells:
        pretrained: {recipe: pretrained}
        alpha 1: {}
        alpha 0: {alpha: 0}
        alpha 3: {alpha: 3}
        "control, alpha 1": {geometry: euclidean}
        "control, alpha 3": {geometry: euclidean, alpha: 3}
        the printed rate: {lr: 1.0e-4}
        rate 2e-6: {lr: 2.0e-6}
        rate 1e-6: {lr: 1.0e-6}
        "rate 1e-6, alpha 3": {lr: 1.0e-6, alpha: 3}
        "rate 5e-7, alpha 3": {lr: 5.0e-7, alpha: 3}
    defaults:
      question: What do the recipe's defaults learn from data of several sizes?
      recipe: hanclip
      benchmarks: *validation
      set: {lora_rank: 8, lora_dropout: 0, batch_size: 32, epochs: null, lr: null, warmup_steps: 2, sample_rows: false}
      cells:
        pretrained: {recipe: pretrained}
        100 rows: {data: negation/train_small.jsonl, rows: 100}
        "1,000 rows": {data: negation/train_small.jsonl, rows: null}
        "5,000 rows": {sample_rows: true, steps: 157}
        the top layer: {data: negation/train_small.jsonl, rows: null, layers: 1, epochs: 4, lr: 5.0e-3, alpha: 1}
