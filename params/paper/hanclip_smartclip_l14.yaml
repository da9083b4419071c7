# HANCLIP on SmartCLIP L/14, with the printed settings and those that we inferred.
extends: hanclip_clip_b32
name: hanclip_smartclip_l14
backbone: ViT-L-14-quickgelu:weights/smartclip-L.pt

ablations:
  studies:
    negbench:
      question: Is negation understood?
      benchmarks: [negated, mcq, voc-mcq, ccneg]
      cells: &models
        base: {published: SmartCLIP L/14}
        HANCLIP: {recipe: hanclip, published: HANCLIP on SmartCLIP L/14}
        Euclidean control: {recipe: hanclip, geometry: euclidean, against: HANCLIP}
        alpha 10: {recipe: hanclip, alpha: 10, against: HANCLIP}  # the value that we found best
    forgetting:
      question: Are classification and plain retrieval kept?
      benchmarks: [imagenet, cifar10, cifar100, coco, flickr30k, urban1k, sharegpt4v]
      cells: *models
