# What the negation methods have learned, beyond NegBench's questions. It shares the models of the preset `coco`.
#   python benchmarks/negation.py data
#   hyplib run benchmarks/negation.yaml
extends: coco

benchmarks:
  known-wording: {task: mcq, path: negation/known_wording.csv, images: coco/val2017}
  new-wording: {task: mcq, path: negation/new_wording.csv, images: coco/val2017}
  held-out-objects: {task: mcq, path: negation/held_out_objects.csv, images: coco/val2017}
  validation: {task: mcq, path: negation/validation_questions.csv, images: coco_labelled}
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
      benchmarks: [known-wording, new-wording, held-out-objects]
      cells:
        pretrained: {}
        clause scoring: {scorer: clauses}
        absence recipe: {recipe: absence}
        without those objects: {recipe: absence, data: negation/train_without_them.jsonl, against: absence recipe, seeds: 1}
