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

hyfl:  # the rate and weights of paper/hyfl_b16. The rest was chosen with benchmarks/hyfl.yaml
  lift: hubness
  perturb: [drop50]
  stretch: 4
  towers: both
  tuning: full
  layers: null
  batch_size: 32
  epochs: 4
  lr: 1.0e-5
  warmup_steps: 5
  temperature: 0.03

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
  cifar100: {task: classification, protocol: cifar100, path: cifar100/test}
  originals: {task: originals, path: coco/narratives_test.jsonl, also: [coco/comprecap_test.jsonl], overflow: cut, perturbation_seeds: 1}

ablations:
  seeds: [0, 1, 2]
  studies:
    long_captions:
      question: How much does HyFL gain on long captions, and how much of that do its controls gain?
      recipe: hyfl
      benchmarks: [narratives, comprecap, did-bench, short]
      cells: &models
        pretrained: {recipe: pretrained}
        HyFL: {}
        Euclidean control: {geometry: euclidean, against: HyFL}
        no perturbed captions: {perturb: [], against: HyFL}
    perturbations:
      question: How well are perturbed captions retrieved?
      recipe: hyfl
      benchmarks: [disturbed]
      cells: *models
    terms:
      question: What does each term do, with the paper's schedule and our lossless lift?
      recipe: hyfl
      benchmarks: &term_tests [narratives, disturbed, did-bench, short, cifar100]
      set: &schedule {lift: lossless, epochs: 2, temperature: 0.07, perturb: [], seeds: 1}
      cells: &terms
        all terms: {}
        untrained: {steps: 0}
        no distillation: {distill_weight: 0}
        distillation x 10: {distill_weight: 0.5}
        no entailment: {entailment_weight: 0}
        K 0.1: {cone_constant: 0.1}
        "K 0.1, narrowed, weight 1": {cone_constant: 0.1, aperture_scale: 0.7, entailment_weight: 1}
        no entropy: {entropy_weight: 0}
        entropy x 100: {entropy_weight: 10}
        "contrastive, 77 positions": {stretch: 1, geometry: euclidean, short_weight: 0, distill_weight: 0}
    terms_paper_lift:
      question: What does each term do, with the paper's schedule and lift?
      recipe: hyfl
      benchmarks: *term_tests
      set: {<<: *schedule, lift: paper}
      cells: *terms
    originals:
      question: At what rank does a perturbed caption find its original?
      recipe: hyfl
      benchmarks: [originals]
      set: {<<: *schedule, seeds: 3}
      cells:
        by distance: {}
        by cosine: {scorer: cosine}
        by entailment: {scorer: entailment}
        pretrained: {recipe: pretrained}
        "paper's lift, by distance": {lift: paper, seeds: 1}
        "paper's lift, by cosine": {lift: paper, scorer: cosine, against: "paper's lift, by distance", seeds: 1}
        "paper's lift, by entailment": {lift: paper, scorer: entailment, against: "paper's lift, by distance", seeds: 1}
        perturbed captions: {perturb: [drop50]}
        their cones: &cones {perturb: [drop50], perturbed_cone_weight: 0.1, cone_constant: 0.1, against: perturbed captions}
        their cones x 10: {<<: *cones, perturbed_cone_weight: 1}
        Euclidean control: {perturb: [drop50], geometry: euclidean, against: perturbed captions}
    hubness:
      question: What does moving hubs outward gain on CLIP B/32, with no training?
      benchmarks: [narratives, comprecap, did-bench, short]
      cells:
        pretrained: &b32 {backbone: "ViT-B-32-quickgelu:openai"}
        hubness: &hubness {<<: *b32, recipe: contrastive, steps: 0}
        Euclidean control: {<<: *hubness, geometry: euclidean, against: hubness}
