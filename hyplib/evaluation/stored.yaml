# Tables from docs/, which the notebooks show beside their own small runs. A test holds the two equal.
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
    R@1 of CLIP B/16 after `hyplib run long_captions`, which trains on 694 photos. HyFL has three seeds and its control
    two. The tests are 417 spoken descriptions, two sets of longer captions, and the first set's photos with a short
    caption.
  columns: [narratives, CompreCap, DID-Bench, short]
  rows:
    pretrained: ["40.5 [36.8, 44.5]", "88.0 [82.7, 92.8]", "89.1 [84.2, 93.6]", "52.6 [48.6, 56.8]"]
    HyFL: ["77.8 [74.2, 81.1]", "96.8 [91.1, 99.2]", "98.7 [93.6, 100.0]", "62.6 [58.3, 66.9]"]
    Euclidean control, less HyFL: ["-0.3 [-1.6, +1.1]", "+0.0 [-1.9, +2.4]", "+0.5 [-0.5, +1.7]", "+0.2 [-1.0, +1.4]"]
disturbed:
  caption: >-
    R@1 of CLIP B/16 on perturbed descriptions of real photos, after `hyplib run long_captions`. HyFL has three seeds
    and its control two.
  columns: [clean, 30% of words dropped, 50% dropped, no first sentence, sentences shuffled]
  rows:
    pretrained: ["45.3", "37.5", "29.9", "35.1", "41.2"]
    HyFL: ["80.3", "67.8", "55.5", "63.1", "73.3"]
    Euclidean control: ["80.2", "66.9", "54.7", "63.1", "72.3"]
hyfl_terms:
  caption: >-
    R@1 of CLIP B/16 with both towers training, after `hyplib run long_captions --study terms`, with one seed. The first
    row holds scores, and the others paired differences from it. Entropy has no gradient under this lift, so it has no
    row.
  columns: [narratives, half the words, short captions]
  rows:
    all terms: ["71.7", "46.0", "60.1"]
    no distillation: ["+0.4 [-1.3, +2.0]", "-0.4 [-1.8, +1.1]", "-1.9 [-3.7, -0.1]"]
    distillation × 10: ["-6.7 [-9.3, -4.0]", "-3.3 [-5.5, -1.0]", "-1.7 [-4.7, +1.4]"]
    no entailment: ["-0.5 [-1.5, +0.5]", "-0.4 [-1.3, +0.5]", "-1.0 [-2.2, +0.3]"]
    K = 0.1: ["-0.6 [-1.9, +0.7]", "+0.0 [-1.0, +1.0]", "+0.8 [-0.2, +2.0]"]
    K = 0.1, narrowed, weight 1: ["-9.8 [-12.6, -7.1]", "-2.9 [-5.6, -0.2]", "-3.7 [-6.1, -1.1]"]
hanclip:
  caption: >-
    CLIP B/32 on NegBench after `hyplib run coco`, which tunes every weight on 20,000 rows. VOC is whole, and COCO is
    2,871 of its 5,000 photos. Plain contrastive tuning has one seed, and the other trained rows three.
  columns: [VOC multiple choice, COCO multiple choice, negated text-to-image R@1, CIFAR-100]
  rows:
    pretrained: ["37.9 [36.6, 39.2]", "37.9 [36.4, 39.4]", "27.7 [26.6, 28.9]", "64.3"]
    HANCLIP: ["50.9 [49.5, 52.3]", "48.1 [46.6, 49.6]", "35.7 [34.2, 37.3]", "61.8"]
    no angular loss: ["39.8 [38.4, 41.2]", "39.2 [37.8, 40.7]", "35.9 [34.6, 37.1]", "61.1"]
    Euclidean control: ["51.1 [49.5, 52.6]", "48.5 [47.1, 50.1]", "36.3 [34.8, 37.8]", "62.2"]
    plain contrastive: ["34.4 [33.1, 35.8]", "31.1 [29.7, 32.5]", "36.0 [34.8, 37.3]", "62.2"]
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
    CLIP B/32 after `hyplib run coco`, which tunes every weight on 20,000 COCO captions with one seed. Retrieval is among
    2,871 other COCO photos. The two CIFAR sets are whole, and show what was forgotten.
  columns: [image-to-text / text-to-image R@1, CIFAR-10, CIFAR-100]
  rows:
    pretrained: ["51.9 / 32.9", "89.7", "64.3"]
    plain contrastive: ["58.9 / 41.3", "85.3", "62.2"]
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
meru:
  caption: >-
    Two models of 4 million weights, trained from random ones on 20,000 generated scenes by `hyplib run
    benchmarks/meru.yaml`, with three seeds. They are scored on 1,000 other scenes.
  columns: [image-to-text R@1, text-to-image R@1, precision of walks, recall of walks, order of levels]
  rows:
    CLIP: ["99.9 [99.4, 100.0]", "99.9 [99.4, 100.0]", "40.4 [39.3, 41.4]", "69.2 [67.6, 70.6]", "100.0 [99.1, 100.0]"]
    MERU: ["98.6 [97.7, 99.3]", "99.1 [98.3, 99.6]", "27.2 [24.1, 30.4]", "60.7 [55.8, 66.3]", "99.5 [98.2, 100.0]"]
hanclip_terms:
  caption: >-
    Paired differences from HANCLIP on NegBench, for CLIP B/32 with every weight tuned on 20,000 rows, after `hyplib run
    coco`. Plain contrastive tuning has one seed, and the other rows three.
  columns: [COCO multiple choice, VOC multiple choice, negated text-to-image R@1]
  rows:
    no angular loss: ["-8.8 [-9.9, -7.7]", "-11.1 [-12.2, -10.1]", "+0.1 [-0.7, +1.1]"]
    Euclidean control: ["+0.5 [+0.1, +0.9]", "+0.2 [-0.6, +0.9]", "+0.6 [-0.2, +1.2]"]
    plain contrastive: ["-17.1 [-18.6, -15.5]", "-16.3 [-17.6, -15.0]", "+0.1 [-0.7, +0.8]"]
