# Which of HANCLIP's settings matter, at the paper's size and on validation data. It shares the models of the preset `coco`.
#   hyplib fetch benchmarks/negation.yaml
#   python benchmarks/negation.py data
#   hyplib run benchmarks/hanclip.yaml --set trainer.precision=bf16
extends: negation.yaml

ablations:
  only: [alpha, readings, small]
  seeds: [0]
  studies:
    alpha:
      question: How much angular loss?
      recipe: hanclip
      benchmarks: &validation [validation-choices, validation-negated, validation-plain]
      cells:
        pretrained: {recipe: pretrained}
      sweep: {alpha: [0, 1, 3, 10, 30, 100], geometry: [hyperbolic, euclidean]}
    readings:  # for the paper's own templates, run it again with --set hanclip.templates=FILE
      question: Does another reading of the paper do better?
      recipe: hanclip
      benchmarks: *validation
      cells:
        ours: {}
        three times the rate: {lr: 3.0e-4}
        full tuning: {towers: both, tuning: full, lr: 5.0e-6}
        clipped features: {lift: clipped}
        raw features: {lift: raw}
        summed loss: {text_to_image_weight: 64, image_to_text_weight: 64, text_to_text_weight: 64}
        LoRA at the printed rate: {lr: 5.0e-6}
        full tuning at the printed rate: {towers: both, tuning: full, lr: 1.0e-4}
        no commas: {negative_commas: false}
    small:
      question: What do the recipe's defaults, which tune only the top layer, learn from small data?
      recipe: hanclip
      benchmarks: *validation
      set:
        data: negation/train_small.jsonl
        rows: null
        layers: 1
        lora_rank: 8
        lora_dropout: 0
        batch_size: 32
        epochs: 4
        warmup_steps: 2
      cells:
        pretrained: {recipe: pretrained}
      sweep: {alpha: [1, 10], lr: [5.0e-3, 5.0e-4, 1.0e-4]}
