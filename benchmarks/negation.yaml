# What the negation methods have learned, beyond NegBench's questions. It shares the models of the preset `coco`.
#   python benchmarks/negation.py data
#   hyplib run benchmarks/negation.yaml
extends: coco

benchmarks:
  known-wording: {task: mcq, path: negation/known_wording.csv, images: coco/val2017}
  new-wording: {task: mcq, path: negation/new_wording.csv, images: coco/val2017}
  held-out-objects: {task: mcq, path: negation/held_out_objects.csv, images: coco/val2017}

ablations:
  studies:
    generalisation:
      question: Are wordings and objects read that were never trained on?
      benchmarks: [known-wording, new-wording, held-out-objects]
      cells:
        pretrained: {}
        clause scoring: {scorer: clauses}
        absence recipe: {recipe: absence}
        without those objects: {recipe: absence, data: negation/train_without_them.jsonl, against: absence recipe, seeds: 1}
