# HANCLIP's ablations on Long-CLIP L/14. For the paper's other rows, change the backbone with --set and --out.
extends: hanclip_longclip_l14
name: hanclip_ablations

ablations:
  studies:
    terms:
      question: Does each loss term help?
      recipe: hanclip
      benchmarks: [negated, mcq, urban1k, flickr30k, imagenet]
      cells:
        both losses: {}
        base: {recipe: pretrained}
        no angular loss: {alpha: 0}
        alpha 10: {alpha: 10}  # the value that we found best
        no text to image: {text_to_image_weight: 0}
        no image to text: {image_to_text_weight: 0}
        no text to text: {text_to_text_weight: 0}
        Euclidean control: {geometry: euclidean}
    towers:
      question: What should be tuned?
      recipe: hanclip
      benchmarks: [negated, mcq, urban1k, sharegpt4v, flickr30k]
      cells:
        base: {recipe: pretrained}
        full tuning: {towers: both, tuning: full, lr: 5.0e-6}
        LoRA on vision: {towers: vision}
        LoRA on text: {}
        LoRA on both: {towers: both}
    alpha:
      question: How much angular loss?
      recipe: hanclip
      benchmarks: [negated, mcq]
      sweep: {alpha: [1, 0, 0.25, 0.5, 0.75, 1.5, 2, 10]}  # we found the last one best
