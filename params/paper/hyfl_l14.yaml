# HyFL-CLIP on OpenAI's ViT-L/14, with the printed settings and those that we inferred.
extends: hyfl_b16
name: hyfl_l14
backbone: ViT-L-14-quickgelu:openai
hyfl: {micro_batch_size: 32}

ablations:
  studies:
    long_captions:
      question: How well are long captions retrieved?
      benchmarks: [docci, dci, long-dci, urban1k]
      cells: &models
        CLIP: {published: CLIP L/14}
        Long-CLIP: {backbone: "ViT-L-14-quickgelu:weights/longclip-L.pt", published: Long-CLIP L/14}
        HiMo-CLIP: {backbone: "ViT-L-14-quickgelu:weights/himo-clip-L.pt", published: HiMo-CLIP L/14}
        HyFL-CLIP: {recipe: hyfl, published: HyFL-CLIP L/14}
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
