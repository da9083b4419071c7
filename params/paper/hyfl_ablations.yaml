# HyFL-CLIP's ablations on ViT-L/14, and ours. Each row is a full training run: see `hyplib cell` for job arrays.
extends: hyfl_l14
name: hyfl_ablations

ablations:
  studies:
    terms:
      question: Does each loss term help?
      recipe: hyfl
      benchmarks: &sets [docci, dci, long-dci, urban1k, coco, flickr30k, urban1k-perturbed]
      cells:
        all terms: {}
        no entailment: {entailment_weight: 0}
        no entailment or distillation: {entailment_weight: 0, distill_weight: 0}
        no distillation: {distill_weight: 0}
        no short captions: {short_weight: 0}
        no entropy: {entropy_weight: 0}
    short_weight:
      question: How much does short_weight matter?
      recipe: hyfl
      benchmarks: *sets
      sweep: {short_weight: [0.1, 0.01, 0.05, 0.15, 0.2]}
    distill_weight:
      question: How much does distill_weight matter?
      recipe: hyfl
      benchmarks: *sets
      sweep: {distill_weight: [0.05, 0.01, 0.03, 0.07, 0.09]}
    entailment_weight:
      question: How much does entailment_weight matter?
      recipe: hyfl
      benchmarks: *sets
      sweep: {entailment_weight: [0.1, 0.01, 0.05, 0.15, 0.2]}
    entropy_weight:
      question: How much does entropy_weight matter?
      recipe: hyfl
      benchmarks: *sets
      sweep: {entropy_weight: [0.1, 0.01, 0.05, 0.15, 0.2]}
    ours:
      question: Do the geometry, the lift, the cone width and the short caption matter?
      recipe: hyfl
      benchmarks: *sets
      cells:
        paper: {}
        hyperbolic twin: {entailment_weight: 0, entropy_weight: 0}
        Euclidean control: {geometry: euclidean, against: hyperbolic twin}
        lossless lift: {lift: lossless}
        K = 0.1: {cone_constant: 0.1}
        sampled short caption: {short_caption: sampled}
