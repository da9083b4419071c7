# `photos`, with faithful long captions and more training on them. docs/data.md describes the folder.
#   hyplib run narratives --set data.root=FOLDER
extends: photos
name: narratives

data:
  long_train: {path: coco/narratives_train.jsonl, also: [coco/comprecap_train.jsonl]}

benchmarks:
  long: {path: coco/narratives_test.jsonl}
  comprecap: {task: long-retrieval, path: coco/comprecap_test.jsonl, perturbations: [drop50, no_first], perturbation_seeds: 1, overflow: cut}
  faithful: {task: long-retrieval, path: coco/narratives_test.jsonl, also: [coco/comprecap_test.jsonl], overflow: cut}
  invented: {task: long-retrieval, path: coco/long_test.jsonl, overflow: cut}

# Chosen by cross-validation on the training photos, where more layers or epochs gained less than a point.
hyfl: {tuning: full, epochs: 4, lr: 1.0e-4, warmup_steps: 5, temperature: 0.02, short_weight: 0.5}
one_model: {rows: 800, epochs: 5, score_weight: 3.0e+4}

trainer: {save_every: 50}

ablations:
  studies:
    long_captions:
      question: How much does HyFL gain on faithful long captions, and how much of that do its controls gain?
      recipe: hyfl
      benchmarks: [long, comprecap, short]
      cells:
        pretrained: {recipe: pretrained}
        stretched only: &stretched {steps: 0, geometry: euclidean}
        contrastive, 64 tokens: &contrastive {stretch: 1, geometry: euclidean, short_weight: 0, distill_weight: 0}
        Euclidean control: {geometry: euclidean}
        HyFL: {}
    hyfl_terms:  # entailment and entropy have no gradient with these settings, so the preset long_captions tests them
      question: Does each of HyFL's terms help, and does the geometry?
      recipe: hyfl
      benchmarks: [long, comprecap, short]
      cells:
        HyFL: {}
        stretched only: *stretched
        contrastive, 64 tokens: *contrastive
        no long: {long_weight: 0}
        no short: {short_weight: 0}
        no distill: {distill_weight: 0}
        Euclidean control: {geometry: euclidean}
    robustness:
      question: What makes long captions robust?
      recipe: hyfl
      benchmarks: [long]
      cells:
        HyFL: {}
        HyFL, Euclidean: {geometry: euclidean}
        active cones: {cone_constant: 0.1, radius: 2.0}
        sampled short caption: {short_caption: sampled}
        sampled short caption, Euclidean: {short_caption: sampled, geometry: euclidean, against: sampled short caption}
        perturbed training: {perturb: [drop50]}
        perturbed training, Euclidean: {perturb: [drop50], geometry: euclidean, against: perturbed training}
    windows:
      question: Does reading on beat cutting short, with no training?
      benchmarks: [faithful, long, comprecap, invented]
      cells:
        cut: {overflow: cut}
        windows: {overflow: windows}
    lifts:
      question: Which lift is better, and do narrower cones matter under the paper's?
      recipe: hyfl
      benchmarks: [long, short]
      cells:
        lossless: {}
        paper, untrained: {lift: paper, steps: 0}
        paper: {lift: paper}
        paper, K 0.1: {lift: paper, cone_constant: 0.1, against: paper}
        paper, no entailment: {lift: paper, entailment_weight: 0, against: "paper, K 0.1"}
        paper, neither: {lift: paper, entailment_weight: 0, entropy_weight: 0, against: "paper, no entailment"}
    hanclip_terms:
      question: Does each of HANCLIP's terms help, and does the geometry?
      recipe: hanclip
      benchmarks: [pairs, mcq, short]
      cells:
        HANCLIP: {}
        pretrained: {recipe: pretrained}
        no text to image: {text_to_image_weight: 0}
        no image to text: {image_to_text_weight: 0}
        no text to text: {text_to_text_weight: 0}
        no angular: {alpha: 0}
        Euclidean control: {geometry: euclidean}
    backbones:
      question: Does SigLIP 2 do better than SigLIP, as it comes and with clause scoring?
      benchmarks: [mcq, negated, long, short]
      cells:
        SigLIP: {}
        SigLIP, clause scoring: {scorer: clauses}
        SigLIP 2: {backbone: google/siglip2-base-patch16-224}
        SigLIP 2, clause scoring: {backbone: google/siglip2-base-patch16-224, scorer: clauses, against: SigLIP 2}
