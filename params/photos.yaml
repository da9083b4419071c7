# The notebooks on real photos: a cut of COCO with NegBench's questions. docs/data.md describes the folder.
#   hyplib run photos --set data.root=FOLDER
name: photos

data:
  root: data
  train: {path: coco/objects_train.csv, images: coco}
  long_train: coco/long_train.jsonl

benchmarks:
  long: {task: long-retrieval, path: coco/long_test.jsonl, perturbations: [drop50, no_first], perturbation_seeds: 1, overflow: cut}
  short: {task: retrieval, path: coco/annotations/captions_test.json, images: coco, captions: 1}
  coco: {task: retrieval, path: coco/annotations/captions_test.json, images: coco}
  flickr: {task: retrieval, path: flickr8k/Flickr8k.token.txt}
  pairs: {task: negation-pairs, path: negbench/COCO_val_retrieval.csv, images: coco, limit: 200}
  mcq: {task: mcq, path: negbench/COCO_val_mcq_llama3.1_rephrased.csv, images: coco}
  negated:
    task: retrieval
    path: negbench/COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv
    images: coco
    captions: 1
  hierarchy: {task: hierarchy, path: hierarcaps/hierarcaps_test.csv, count: 1000}

# As in quick, only the last text layer trains, so that a grid of three seeds fits on a CPU.
hyfl: {lift: lossless, layers: 1, lr: 1.0e-2, epochs: 2, variants: 1}
hanclip: {layers: 1, lr: 5.0e-3, alpha: 1, epochs: 1, rows: 800, variants: 1}  # the other training photos served to choose settings
absence: {rows: 800, variants: 1, tuning: full, layers: 1, batch_size: 32, epochs: 5, lr: 4.0e-4}
hierarchy:
  data: {path: hierarcaps/chains_train.csv, images: coco}
  rows: 2800  # as many as two cores encode in a quarter of an hour
  batch_size: 64
  epochs: 8
  lr: 2.0e-3
  weight_decay: 5.0
one_model: {rows: 160, epochs: 10, score_weight: 0}  # every text must be encoded again at the longer context

ablations:
  seeds: [0, 1, 2]
  studies:
    hyfl_terms:  # entailment and entropy have no gradient with these settings, so the preset long_captions tests them
      question: Does each of HyFL's terms help, and does the geometry?
      recipe: hyfl
      benchmarks: [long, short]
      cells:
        HyFL: {}
        stretched only: {steps: 0, geometry: euclidean}
        no long: {long_weight: 0}
        no short: {short_weight: 0}
        no distill: {distill_weight: 0}
        Euclidean control: {geometry: euclidean}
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
