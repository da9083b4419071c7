# Pretrained CLIP against its published figures, on whichever of these sets are there. Nothing trains.
#   hyplib fetch published
#   hyplib run published
name: published
backbone: ViT-B-32-quickgelu:openai
notebooks: [4]
trainer: {shared_layers: null, precision: fp32}  # also on a GPU, where bf16 would move the figures

data:
  root: data  # laid out as in docs/data.md

benchmarks:
  cifar10: {task: classification, protocol: cifar10, path: cifar10/test, partial: true}
  cifar100: {task: classification, protocol: cifar100, path: cifar100/test, partial: true}
  imagenet: {task: classification, protocol: imagenet, path: imagenet/val, partial: true}
  voc-mcq: {task: mcq, protocol: negbench-voc-mcq, path: negbench/VOC2007_mcq_llama3.1_rephrased.csv, images: VOCdevkit/VOC2007/JPEGImages, partial: true}
  mcq: {task: mcq, protocol: negbench-coco-mcq, path: negbench/COCO_val_mcq_llama3.1_rephrased.csv, images: coco/val2017, partial: true}
  negated: {task: retrieval, protocol: negbench-negated-retrieval, path: negbench/COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv, images: coco/val2017, partial: true}
  coco: {task: retrieval, protocol: coco, path: coco/annotations/captions_val2017.json, images: coco/val2017, partial: true}
  flickr30k: {task: retrieval, protocol: flickr30k, path: flickr30k/results_20130124.token, images: flickr30k/flickr30k-images, partial: true}
  urban1k: {task: long-retrieval, protocol: urban1k, path: Urban1k, partial: true}
  sharegpt4v: {task: long-retrieval, protocol: sharegpt4v-test, path: sharegpt4v/share-captioner_coco_lcs_sam_1246k_1107.json, partial: true}
  docci: {task: long-retrieval, protocol: docci, path: docci/docci_descriptions.jsonlines, images: docci/images, partial: true}
  dci: {task: long-retrieval, protocol: dci, path: dci/DCI_test.json, images: dci/photos, partial: true}
  long-dci: {task: long-retrieval, protocol: long-dci, path: dci/dci_long.csv, images: dci/photos, partial: true}
  hierarcaps: {task: hierarchy, protocol: hierarcaps, path: hierarcaps/hierarcaps_test.csv, images: hierarcaps/test_imgs, partial: true, show: [precision, recall, tau]}

ablations:
  studies:  # B/16 takes four times as long, so it has a study of its own
    b32:
      question: Does CLIP B/32 score here as it is published?
      benchmarks: [cifar10, cifar100, imagenet, voc-mcq, mcq, negated, coco, flickr30k, urban1k, sharegpt4v]
      cells:
        CLIP B/32: {published: CLIP B/32}
    hierarcaps:
      question: Does CLIP B/32 walk to the root as either source says?
      benchmarks: [hierarcaps]
      cells:
        CLIP B/32: {published: CLIP B/32}
        # The same model again. A row that is set against itself is compared with none.
        "CLIP B/32, beside RCME": {published: CLIP B/32 as RCME reran it, against: "CLIP B/32, beside RCME"}
    b16:
      question: Does CLIP B/16 score here as it is published?
      benchmarks: [cifar10, cifar100, imagenet, voc-mcq, mcq, negated, coco, flickr30k, urban1k, sharegpt4v, docci, dci, long-dci, hierarcaps]
      cells:
        CLIP B/16: {backbone: "ViT-B-16-quickgelu:openai", published: CLIP B/16}
