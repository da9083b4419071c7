# HANCLIP on OpenAI's ViT-B/32, with the printed settings and those that we inferred. docs/reproducing.md maps its tables to these studies.
name: hanclip_clip_b32
backbone: ViT-B-32-quickgelu:openai
notebooks: [4]
trainer: {workers: 8, cache: false, shared_layers: null, save_every: 200}  # add `processes: 4` for four GPUs

data:
  root: data  # laid out as in docs/data.md
  train: {protocol: ccneg-train, path: ccneg/ccneg_preprocessed.pt, images: ccneg/ccneg_images}

hanclip:
  lift: fixed
  radius: 2.0  # a unit feature in the ball
  curvature: 0.1
  towers: text
  tuning: lora
  layers: null
  lora_rank: 2
  lora_dropout: 0.25
  rows: 20000
  sample_rows: true
  variants: null
  batch_size: 64
  epochs: 1
  lr: 1.0e-4  # inferred: the paper prints its two rates the other way round
  weight_decay: 0.05
  warmup_steps: 200
  temperature: 0.01
  alpha: 1.0  # as printed

benchmarks:
  negated: {task: retrieval, protocol: negbench-negated-retrieval, path: negbench/COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv, images: coco/val2017, show: [i2t_r1, i2t_r5, i2t_r10, t2i_r1, t2i_r5, t2i_r10, rsum]}
  mcq: {task: mcq, protocol: negbench-coco-mcq, path: negbench/COCO_val_mcq_llama3.1_rephrased.csv, images: coco/val2017}
  voc-mcq: {task: mcq, protocol: negbench-voc-mcq, path: negbench/VOC2007_mcq_llama3.1_rephrased.csv, images: VOCdevkit/VOC2007/JPEGImages}
  ccneg: {task: hard-negatives, protocol: ccneg-test, path: ccneg/ccneg_preprocessed.pt, images: ccneg/ccneg_images}
  imagenet: {task: classification, protocol: imagenet, path: imagenet/val}
  cifar10: {task: classification, protocol: cifar10, path: cifar10/test}
  cifar100: {task: classification, protocol: cifar100, path: cifar100/test}
  coco: {task: retrieval, protocol: coco, path: coco/annotations/captions_val2017.json, images: coco/val2017}
  flickr30k: {task: retrieval, protocol: flickr30k, path: flickr30k/results_20130124.token, images: flickr30k/flickr30k-images}
  urban1k: {task: long-retrieval, protocol: urban1k, path: Urban1k}
  sharegpt4v: {task: long-retrieval, protocol: sharegpt4v-test, path: sharegpt4v/share-captioner_coco_lcs_sam_1246k_1107.json}
  fashioniq: {task: composed, protocol: fashioniq, path: fashioniq}
  cirr: {task: composed, protocol: cirr, path: cirr/captions/cap.rc2.val.json, images: cirr/img_raw}
  circo: {task: composed, protocol: circo, path: circo/annotations/val.json}
  sketchy: {task: sketch, protocol: sketchy, path: Sketchy/zeroshot0/sketch_tx_000000000000_ready_filelist_zero.txt, gallery: Sketchy/zeroshot0/all_photo_filelist_zero.txt}
  tu-berlin: {task: sketch, protocol: tu-berlin, path: TUBerlin/zeroshot/png_ready_filelist_zero.txt, gallery: TUBerlin/zeroshot/ImageResized_ready_filelist_zero.txt}

ablations:
  studies:
    negbench:
      question: Is negation understood?
      benchmarks: [negated, mcq, voc-mcq, ccneg]
      cells: &models
        base: {published: CLIP B/32}
        HANCLIP: {recipe: hanclip, published: HANCLIP on CLIP B/32}
        Euclidean control: {recipe: hanclip, geometry: euclidean, against: HANCLIP}
        alpha 10: {recipe: hanclip, alpha: 10, against: HANCLIP}  # the value that we found best
    forgetting:
      question: Are classification and plain retrieval kept?
      benchmarks: [imagenet, cifar10, cifar100, coco, flickr30k, urban1k, sharegpt4v]
      cells: *models
