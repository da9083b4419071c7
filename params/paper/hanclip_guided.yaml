# Image-guided retrieval, zero-shot. The paper's figures come from a trained fusion model, so they are not comparable.
extends: hanclip_clip_l14
name: hanclip_guided

ablations:
  studies:
    guided:
      question: Does HANCLIP help zero-shot composed and sketch retrieval?
      benchmarks: [fashioniq, cirr, circo, sketchy, tu-berlin]
      cells:
        base: {}
        HANCLIP: {recipe: hanclip}
