# The other negation models of HANCLIP's first table. Save each author's file under the name given here.
extends: hanclip_clip_b32
name: hanclip_baselines

ablations:
  studies:
    baselines:
      question: How do other negation models do?
      benchmarks: [negated, mcq]
      cells:
        CLIP B/32: {published: CLIP B/32}
        NegationCLIP B/32: {backbone: "ViT-B-32-quickgelu:weights/negationclip-B32.pt", published: NegationCLIP B/32}
        NegationCLIP B/16: {backbone: "ViT-B-16-quickgelu:weights/negationclip-B16.pt", published: NegationCLIP B/16}
        NegationCLIP L/14: {backbone: "ViT-L-14-quickgelu:weights/negationclip-L14.pt", published: NegationCLIP L/14}
        CoN-CLIP B/32: {backbone: "ViT-B-32-gelu:weights/con-clip-B32.pt", published: CoN-CLIP B/32}
        CoN-CLIP L/14: {backbone: "ViT-L-14-gelu:weights/con-clip-L14.pt", published: CoN-CLIP L/14}
        CE-CLIP B/32: {backbone: "ViT-B-32-quickgelu:weights/ce-clip-B32.pt", published: CE-CLIP B/32}
        NegCLIP B/32: {backbone: "ViT-B-32-gelu:weights/negclip-B32.pt", published: NegCLIP B/32}
        NegCLIP-CC12M B/32: {backbone: "ViT-B-32-gelu:weights/negclip-cc12m-B32.pt", published: NegCLIP-CC12M B/32}
        CLIP-CC12M B/32: {backbone: "ViT-B-32-gelu:weights/clip-cc12m-B32.pt", published: CLIP-CC12M B/32}
