# Tables from docs/results.md, which the notebooks show beside their own small runs. A test holds the two equal.
distortion:
  caption: >-
    The mean relative error of the distances between the 163 nodes of a WordNet tree over CIFAR-100's classes, by the
    layout's dimensions, after `hyplib run trees --only 09`.
  columns: [hyperbolic, flat]
  rows:
    "2": ["0.060", "0.213"]
    "3": ["0.035", "0.154"]
    "5": ["0.026", "0.107"]
    "10": ["0.018", "0.074"]
long_captions:
  caption: >-
    R@1 of CLIP B/16 after `hyplib run long_captions`, which trains on 694 photos with one seed. The tests are 417 spoken
    descriptions, two sets of longer captions, and the first set's photos with a short caption.
  columns: [narratives, CompreCap, DID-Bench, short]
  rows:
    pretrained: ["40.6 [36.8, 44.5]", "88.9 [83.7, 93.3]", "87.1 [81.7, 92.1]", "52.5 [48.6, 56.7]"]
    stretched only: ["38.7", "90.4", "82.7", "52.6"]
    HyFL: ["70.7 [67.0, 74.5]", "93.3 [86.5, 96.9]", "96.0 [89.9, 98.8]", "59.8 [56.0, 63.7]"]
    Euclidean control, less HyFL: ["-1.1 [-2.9, +0.7]", "-0.5 [-4.3, +2.9]", "+0.5 [-1.5, +2.5]", "+2.2 [+0.1, +4.2]"]
    contrastive at 77 positions, less HyFL: ["-1.2 [-3.6, +1.0]", "-2.9 [-7.2, +1.0]", "-6.9 [-11.9, -2.5]", "+0.8 [-1.4, +3.0]"]
disturbed:
  caption: R@1 of CLIP B/16 on disturbed descriptions of real photos, after `hyplib run long_captions`, with one seed.
  columns: [clean, 30% of words dropped, 50% dropped, no first sentence, sentences shuffled]
  rows:
    pretrained: ["45.9", "36.8", "29.6", "35.7", "40.9"]
    HyFL: ["74.5", "59.8", "45.8", "53.3", "65.6"]
    Euclidean control: ["73.3", "59.3", "47.1", "51.6", "63.4"]
hyfl_terms:
  caption: >-
    Paired differences in R@1 from HyFL on SigLIP B/16, after `hyplib run narratives --study hyfl_terms`, with three
    seeds. The tests are spoken descriptions of real photos, whole and disturbed.
  columns: [narratives, half the words, no first sentence]
  rows:
    stretched only: ["-5.3 [-7.8, -3.0]", "-2.0 [-4.8, +0.8]", "-5.6 [-8.6, -2.8]"]
    no long: ["-3.0 [-5.2, -0.7]", "-0.9 [-3.2, +1.4]", "-4.0 [-7.0, -1.3]"]
    no short: ["-0.3 [-1.3, +0.7]", "+0.3 [-0.9, +1.5]", "-0.7 [-2.0, +0.5]"]
    no distill: ["+0.2 [-0.5, +0.8]", "-0.3 [-0.7, +0.1]", "-0.6 [-1.2, -0.2]"]
    no entailment, no entropy, or neither: ["0", "0", "0"]
    Euclidean control: ["+0.4 [-1.0, +1.6]", "+0.1 [-1.0, +1.3]", "+0.5 [-0.7, +1.6]"]
hanclip:
  caption: >-
    CLIP B/32 on NegBench after `hyplib run coco`, which trains on 20,000 rows as the paper does. VOC is whole, and COCO
    is 2,871 of its 5,000 photos. The rows with an angular loss have three seeds.
  columns: [VOC multiple choice, COCO multiple choice, negated text-to-image R@1]
  rows:
    pretrained: ["38.7 [37.3, 40.1]", "39.0 [37.6, 40.5]", "26.9 [25.7, 28.1]"]
    HANCLIP, alpha 10: ["42.3 [40.6, 44.0]", "40.2 [38.3, 42.2]", "30.0 [28.9, 31.3]"]
    alpha 1 as printed: ["38.0 [36.5, 39.4]", "37.1 [35.5, 38.8]", "29.4 [28.2, 30.6]"]
    no angular loss: ["37.8 [36.5, 39.2]", "37.1 [35.7, 38.6]", "29.4 [28.1, 30.5]"]
    plain contrastive: ["39.8 [38.4, 41.2]", "40.2 [38.8, 41.7]", "29.1 [27.9, 30.3]"]
alpha:
  caption: >-
    CLIP B/32 with adapters, after 20,000 rows with each alpha and one seed, on validation data. The pretrained model
    scores 40.0 and 26.4.
  columns: [multiple choice, negated text-to-image R@1]
  rows:
    "0": ["41.5", "27.6"]
    "10": ["48.0", "28.5"]
    "20": ["50.1", "27.2"]
    "30": ["50.6", "26.4"]
    "100": ["51.1", "25.1"]
contrastive:
  caption: >-
    CLIP B/32 after `hyplib run coco`, which tunes adapters on 20,000 COCO captions with one seed. Retrieval is among 2,871
    other COCO photos. The two CIFAR sets are whole, and show what was forgotten.
  columns: [image-to-text R@1, text-to-image R@1, CIFAR-10, CIFAR-100]
  rows:
    pretrained: ["52.0 [50.2, 53.8]", "32.0 [30.7, 33.2]", "89.8", "64.2"]
    plain contrastive: ["53.4 [51.5, 55.2]", "33.8 [32.6, 35.1]", "89.9", "64.2"]
negation:
  caption: >-
    CLIP B/32 on all 5,031 of NegBench's VOC questions, after `hyplib run coco --study absence`. The recipe has three
    seeds. Chance is 25.
  columns: [all, answers that affirm, that deny, that do both, with shuffled images]
  rows:
    pretrained: ["38.7 [37.3, 40.1]", "82.7", "3.3", "58.9", "16.9"]
    clause scoring: ["87.1 [86.1, 88.0]", "84.8", "84.3", "90.4", "32.4"]
    absence recipe: ["85.9 [85.0, 86.8]", "92.0", "74.3", "95.1", "29.6"]
hierarchy:
  caption: CLIP B/32 on all 1,000 test photos of HierarCaps, after `hyplib run trees --only 08`, with three seeds.
  columns: [precision, recall, order of levels, leaf R@1]
  rows:
    pretrained: ["14.0 [13.3, 14.7]", "33.5 [31.9, 35.2]", "89.0 [87.9, 90.1]", "54.1"]
    pretrained, same score: ["10.7 [10.3, 11.1]", "50.2 [48.5, 52.0]", "89.0 [87.9, 90.1]", "54.1"]
    word count: ["32.2 [30.6, 34.0]", "30.2 [28.6, 31.9]", "89.0 [88.2, 89.8]", "54.1"]
    hierarchy recipe: ["15.2 [14.6, 15.9]", "48.8 [47.0, 50.8]", "97.6 [97.1, 98.1]", "54.1"]
    flat twin: ["15.6 [14.9, 16.4]", "48.0 [46.2, 49.8]", "97.6 [97.0, 98.1]", "54.1"]
maps:
  caption: >-
    How often the nearest node is right, by the map's dimensions, after `hyplib run trees --only 09`. The model is CLIP
    B/32, and the photos are the 8,000 of CIFAR-100's test set that chose no setting.
  columns: [hyperbolic, flat, difference]
  rows:
    "2": ["85.5 [84.7, 86.3]", "62.1 [61.1, 63.2]", "+23.3 [+22.4, +24.3]"]
    "3": ["86.5 [85.7, 87.3]", "67.6 [66.7, 68.7]", "+18.8 [+17.9, +19.7]"]
    "5": ["87.0 [86.2, 87.8]", "79.8 [79.0, 80.7]", "+7.1 [+6.5, +7.8]"]
    "10": ["87.1 [86.3, 87.8]", "83.4 [82.6, 84.3]", "+3.7 [+3.1, +4.2]"]
