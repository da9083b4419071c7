# What the negation methods have learned, beyond NegBench's questions. It shares the models of the preset `coco`.
#   hyplib fetch benchmarks/negation.yaml
#   python benchmarks/negation.py data
#   hyplib run benchmarks/negation.yaml
extends: coco

hyfl:  # as in the preset long_captions, but only the text tower trains
  data: {path: coco/narratives_train.jsonl, also: [coco/comprecap_train.jsonl]}
  lift: lossless
  stretch: 4
  tuning: full
  layers: null
  epochs: 2
  lr: 1.0e-5
  warmup_steps: 5
  temperature: 0.07

benchmarks:
  narratives: {task: long-retrieval, path: coco/narratives_test.jsonl, overflow: cut}
  known-wording: {task: mcq, path: negation/known_wording.csv, images: coco/val2017}
  new-wording: {task: mcq, path: negation/new_wording.csv, images: coco/val2017}
  held-out-objects: {task: mcq, path: negation/held_out_objects.csv, images: coco/val2017}
  validation: {task: mcq, path: negation/validation_questions.csv, images: coco_labelled}
  validation-choices: {task: mcq, path: negation/validation_choices.csv, images: coco_labelled}
  validation-cifar100: {task: classification, path: cifar100/train}  # ours has the first 50 images of each class
  validation-plain: {task: retrieval, path: negation/validation_plain.jsonl}
  validation-negated: {task: retrieval, path: negation/validation_negated.jsonl}

ablations:
  studies:
    settings:
      question: How many steps does the absence recipe need, and which of its terms?
      benchmarks: [validation, validation-plain, validation-negated]
      cells:
        pretrained: {}
        clause scoring: {scorer: clauses}
        270 steps: &short {recipe: absence, data: negation/train_without_validation.jsonl, steps: 270, seeds: 1}
        no choice: {<<: *short, choice_weight: 0, against: 270 steps}
        no meaning: {<<: *short, meaning_weight: 0, against: 270 steps}
        no distill: {<<: *short, distill_weight: 0, against: 270 steps}
        no score: {<<: *short, score_weight: 0, against: 270 steps}
        810 steps: {<<: *short, steps: 810, against: 270 steps}
    generalisation:
      question: Are wordings and objects read that were never trained on?
      benchmarks: [known-wording, new-wording, held-out-objects, voc-mcq]
      cells:
        pretrained: {}
        clause scoring: {scorer: clauses}
        absence recipe: {recipe: absence, seeds: 1}
        without those objects: {recipe: absence, data: negation/train_without_them.jsonl, against: absence recipe, seeds: 1}
        without labels: {recipe: absence, data: coco_captioned/train.jsonl, rows: 4948, against: absence recipe, seeds: 1}
    one_model:
      question: Can one model read both long captions and negation?
      benchmarks: [voc-mcq, narratives]
      cells:
        pretrained: {}
        HyFL: {recipe: hyfl, seeds: 1}
        absence recipe: {recipe: absence, seeds: 1}
        one model: &both {recipe: absence, start_from: hyfl, against: absence recipe, seeds: 1}
        "one model, beside HyFL": {<<: *both, against: HyFL}
    backbone:
      question: Does clause scoring work on a model that chose none of its settings?
      benchmarks: [voc-mcq]
      cells:
        CLIP B/16: {backbone: "ViT-B-16-quickgelu:openai"}
        clause scoring: {backbone: "ViT-B-16-quickgelu:openai", scorer: clauses}
