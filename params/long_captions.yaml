# HyFL on its own model: every layer of both towers of OpenAI's ViT-B/16, at 248 positions, on 694 photos with long captions.
#   hyplib fetch long_captions
#   hyplib run long_captions
name: long_captions
backbone: ViT-B-16-quickgelu:openai
notebooks: [4]
trainer: {shared_layers: null}

data:
  root: data  # laid out as in docs/data.md
  train: {path: coco/narratives_train.jsonl, also: [coco/comprecap_train.jsonl]}

hyfl:  # as in paper/hyfl_b16, but for the lift, and for a batch and a warm-up that suit so few rows
  lift: lossless
  stretch: 4
  towers: both
  tuning: full
  layers: null
  batch_size: 32
  epochs: 2
  lr: 1.0e-5
  warmup_steps: 5
  temperature: 0.07

benchmarks:
  narratives: {task: long-retrieval, path: coco/narratives_test.jsonl, overflow: cut}
  comprecap: {task: long-retrieval, path: coco/comprecap_test.jsonl, overflow: cut}
  did-bench: {task: long-retrieval, path: did_bench/long_test.jsonl, overflow: cut}
  short: {task: retrieval, path: coco/narratives_test.jsonl}
  disturbed:
    task: long-retrieval
    path: coco/narratives_test.jsonl
    also: [coco/comprecap_test.jsonl]
    overflow: cut
    perturbations: [drop30, drop50, no_first, shuffle, keep2, keep3]
    perturbation_seeds: 1
    show: [r1, drop30_r1, drop50_r1, no_first_r1, shuffle_r1, keep2_r1, keep3_r1]
  originals: {task: originals, path: coco/narratives_test.jsonl, also: [coco/comprecap_test.jsonl], overflow: cut, perturbation_seeds: 1}

ablations:
  studies:
    long_captions:
      question: How much does HyFL gain on long captions, and how much of that do its controls gain?
      recipe: hyfl
      benchmarks: [narratives, comprecap, did-bench, short]
      cells: &models
        pretrained: {recipe: pretrained}
        stretched only: {steps: 0, geometry: euclidean}
        HyFL: {}
        Euclidean control: {geometry: euclidean, against: HyFL}
        "contrastive, 77 positions": {stretch: 1, geometry: euclidean, short_weight: 0, distill_weight: 0, against: HyFL}
        "paper's lift, untrained": {lift: paper, steps: 0, against: stretched only}
        "paper's lift": {lift: paper, against: HyFL}
    perturbations:
      question: How well are disturbed captions retrieved?
      recipe: hyfl
      benchmarks: [disturbed]
      cells: *models
    originals:
      question: At what rank does a disturbed caption find its original?
      recipe: hyfl
      benchmarks: [originals]
      cells:
        by distance: {}
        by cosine: {scorer: cosine}
        by entailment: {scorer: entailment}
        pretrained: {recipe: pretrained}
        "paper's lift, by distance": {lift: paper}
        "paper's lift, by cosine": {lift: paper, scorer: cosine, against: "paper's lift, by distance"}
        "paper's lift, by entailment": {lift: paper, scorer: entailment, against: "paper's lift, by distance"}
    hubness:
      question: What does moving hubs outward gain on CLIP B/32, with no training?
      benchmarks: [narratives, comprecap, did-bench, short]
      cells:
        pretrained: &b32 {backbone: "ViT-B-32-quickgelu:openai"}
        hubness: &hubness {<<: *b32, recipe: contrastive, steps: 0}
        Euclidean control: {<<: *hubness, geometry: euclidean, against: hubness}
