# Negation on OpenAI's ViT-B/32. HANCLIP has the paper's size and schedule, but COCO captions in place of CC-Neg.
# A fully tuned model takes about an hour on one CPU core.
#   hyplib fetch coco
#   hyplib run coco
name: coco
backbone: ViT-B-32-quickgelu:openai
notebooks: [4]
trainer: {shared_layers: null, save_every: 25}

data:
  root: data  # laid out as in docs/data.md
  train: coco_captioned/train.jsonl

hanclip:  # full tuning, which was chosen on validation data with benchmarks/hanclip.yaml
  alpha: 1
  <<: &tuning
    lift: fixed
    radius: 2.0
    curvature: 0.1
    towers: both
    tuning: full
    layers: null
    lora_rank: 2
    lora_dropout: 0.25
    rows: 20000
    sample_rows: true
    batch_size: 64
    epochs: 1
    lr: 5.0e-6
    weight_decay: 0.05
    warmup_steps: 200
    temperature: 0.01
contrastive:  # the same rows and schedule as the Euclidean control, with no negation in them
  <<: *tuning
  geometry: euclidean
absence:
  data: {path: coco_labelled/train.jsonl, also: [coco_captioned/train.jsonl]}

benchmarks:
  voc-mcq: {task: mcq, protocol: negbench-voc-mcq, path: negbench/VOC2007_mcq_llama3.1_rephrased.csv, images: VOCdevkit/VOC2007/JPEGImages}
  mcq: {task: mcq, protocol: negbench-coco-mcq, path: negbench/COCO_val_mcq_llama3.1_rephrased.csv, images: coco/val2017, partial: true}
  negated: {task: retrieval, protocol: negbench-negated-retrieval, path: negbench/COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv, images: coco/val2017, partial: true, show: [i2t_r1, t2i_r1, rsum]}
  pairs: {task: negation-pairs, path: coco/annotations/captions_val2017.json, images: coco/val2017, partial: true, limit: 1000}
  coco: {task: retrieval, protocol: coco, path: coco/annotations/captions_val2017.json, images: coco/val2017, partial: true}
  cifar10: {task: classification, protocol: cifar10, path: cifar10/test}
  cifar100: {task: classification, protocol: cifar100, path: cifar100/test}

ablations:
  seeds: [0, 1, 2]
  studies:
    negation:
      question: Does HANCLIP understand negation better, and which of its parts does that need?
      benchmarks: [voc-mcq, mcq, negated, pairs]
      cells: &models
        pretrained: {published: CLIP B/32}
        HANCLIP: {recipe: hanclip, published: HANCLIP on CLIP B/32}
        no angular loss: {recipe: hanclip, alpha: 0, against: HANCLIP}
        Euclidean control: {recipe: hanclip, geometry: euclidean, against: HANCLIP}
        plain contrastive: {recipe: contrastive, against: HANCLIP, seeds: 1}
        a tenth of the rate: {recipe: hanclip, lr: 5.0e-7, alpha: 3}
        "adapters, alpha 10": &adapters {recipe: hanclip, towers: text, tuning: lora, lr: 1.0e-4, alpha: 10}
        "adapters, alpha 1": {<<: *adapters, alpha: 1}
        "adapters, no angular loss": {<<: *adapters, alpha: 0, against: "adapters, alpha 10", seeds: 1}
        "adapters, Euclidean control": {<<: *adapters, geometry: euclidean, against: "adapters, alpha 10", seeds: 1}
    forgetting:
      question: Are plain retrieval and classification kept?
      benchmarks: [coco, cifar10, cifar100]
      cells: *models
    hubness:
      question: What does moving hubs outward gain, with no training?
      benchmarks: [coco, negated, voc-mcq, mcq, cifar100]
      cells:
        pretrained: {}
        hubness: &hubness {recipe: contrastive, geometry: hyperbolic, lift: hubness, steps: 0, seeds: 1}
        Euclidean control: {<<: *hubness, geometry: euclidean, against: hubness}
    absence:
      question: Do clause scoring and the absence recipe read negation, and at what cost?
      benchmarks: [voc-mcq, mcq, negated, coco, cifar100]
      cells:
        pretrained: {}
        clause scoring: {scorer: clauses}
        absence recipe: {recipe: absence}
        Euclidean control: {recipe: absence, geometry: euclidean, against: absence recipe, seeds: 1}
