# HANCLIP on SmartCLIP B/16, with the printed settings and those that we inferred.
extends: hanclip_clip_b32
name: hanclip_smartclip_b16
backbone: ViT-B-16-quickgelu:weights/smartclip-B.pt

ablations:
  studies:
    negbench:
      question: Is negation understood?
      benchmarks: [negated, mcq, voc-mcq, ccneg]
      cells: &models
        base: {published: SmartCLIP B/16}
        HANCLIP: {recipe: hanclip, published: HANCLIP on SmartCLIP B/16}
        Euclidean control: {recipe: hanclip, geometry: euclidean, against: HANCLIP}
        alpha 10: {recipe: hanclip, alpha: 10, against: HANCLIP}  # the value that we found best
    forgetting:
      question: Are classification and plain retrieval kept?
      benchmarks: [imagenet, cifar10, cifar100, coco, flickr30k, urban1k, sharegpt4v]
      cells: *models
