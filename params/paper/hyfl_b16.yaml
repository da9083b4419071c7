# HyFL-CLIP on OpenAI's ViT-B/16, with the printed settings and those that we inferred. docs/reproducing.md maps its tables to these studies.
name: hyfl_b16
backbone: ViT-B-16-quickgelu:openai
notebooks: [4]
trainer: {workers: 8, cache: false, shared_layers: null, save_every: 200}  # add `processes: 4` for four GPUs

data:
  root: data  # laid out as in docs/data.md
  train: {protocol: sharegpt4v-train, path: sharegpt4v/share-captioner_coco_lcs_sam_1246k_1107.json}

hyfl:
  lift: paper
  curvature: 1.0
  stretch: 4  # 77 positions become 248
  towers: both  # inferred
  tuning: full
  layers: null
  short_caption: first  # inferred
  variants: null
  batch_size: 1024
  micro_batch_size: 128  # bounds memory, and changes no result; chosen to fit 24 GB
  epochs: 2
  lr: 1.0e-5
  weight_decay: 0.025
  warmup_steps: 200
  temperature: 0.07
  short_weight: 0.1
  distill_weight: 0.05
  entailment_weight: 0.1
  entropy_weight: 0.1
  distill_temperature: 0.005
  entailment_temperature: 0.07  # not given in the paper
  cone_constant: 1.0
  aperture_scale: 1.2

benchmarks:
  docci: {task: long-retrieval, protocol: docci, path: docci/docci_descriptions.jsonlines, images: docci/images}
  dci: {task: long-retrieval, protocol: dci, path: dci/DCI_test.json, images: dci/photos}
  long-dci: {task: long-retrieval, protocol: long-dci, path: dci/dci_long.csv, images: dci/photos}
  urban1k: {task: long-retrieval, protocol: urban1k, path: Urban1k}
  docci-perturbed: {task: long-retrieval, protocol: docci, path: docci/docci_descriptions.jsonlines, images: docci/images, perturbations: [drop30, drop50, no_first, shuffle, keep2, keep3]}
  dci-perturbed: {task: long-retrieval, protocol: dci, path: dci/DCI_test.json, images: dci/photos, perturbations: [drop30, drop50, no_first, shuffle, keep2, keep3]}
  long-dci-perturbed: {task: long-retrieval, protocol: long-dci, path: dci/dci_long.csv, images: dci/photos, perturbations: [drop30, drop50, no_first, shuffle, keep2, keep3]}
  urban1k-perturbed: {task: long-retrieval, protocol: urban1k, path: Urban1k, perturbations: [drop30, drop50, no_first, shuffle, keep2, keep3]}
  urban1k-originals: {task: originals, protocol: urban1k, path: Urban1k}
  coco: {task: retrieval, protocol: coco, path: coco/annotations/captions_val2017.json, images: coco/val2017}
  flickr30k: {task: retrieval, protocol: flickr30k, path: flickr30k/results_20130124.token, images: flickr30k/flickr30k-images}
  coco-text: {task: text-retrieval, protocol: coco-karpathy, path: karpathy/dataset_coco.json, images: coco}
  flickr30k-text: {task: text-retrieval, protocol: flickr30k-karpathy, path: karpathy/dataset_flickr30k.json, images: flickr30k/flickr30k-images}
  sugarcrepe: {task: hard-negatives, protocol: sugarcrepe-replace, path: sugarcrepe, images: coco/val2017}

ablations:
  studies:
    long_captions:
      question: How well are long captions retrieved?
      benchmarks: [docci, dci, long-dci, urban1k]
      cells: &models
        CLIP: {published: CLIP B/16}
        Long-CLIP: {backbone: "ViT-B-16-quickgelu:weights/longclip-B.pt", published: Long-CLIP B/16}
        HyFL-CLIP: {recipe: hyfl, published: HyFL-CLIP B/16}
        hyperbolic twin: {recipe: hyfl, entailment_weight: 0, entropy_weight: 0, against: HyFL-CLIP}
        Euclidean control: {recipe: hyfl, geometry: euclidean, against: hyperbolic twin}
    perturbations:
      question: How well are perturbed captions retrieved?
      benchmarks: [docci-perturbed, dci-perturbed, long-dci-perturbed, urban1k-perturbed]
      cells: *models
    short_captions:
      question: Are short captions kept?
      benchmarks: [coco, flickr30k]
      cells: *models
    text_to_text:
      question: Do captions of one image find each other?
      benchmarks: [coco-text, flickr30k-text]
      cells: *models
    hard_negatives:
      question: Is a caption told from a one-word change of it?
      benchmarks: [sugarcrepe]
      cells: *models
    entailment_ranking:
      question: At what rank does a perturbed caption find its original?
      recipe: hyfl
      benchmarks: [urban1k-originals]
      cells:
        by distance: {}
        by cosine: {scorer: cosine}
        by entailment: {scorer: entailment}
