# Scores the `hyfl` recipe with nothing set, on the test sets of the preset `long_captions`.
#   hyplib fetch long_captions
#   hyplib run benchmarks/hyfl_default.yaml
name: hyfl_default
notebooks: [4]

data:
  root: data
  train: {path: coco/narratives_train.jsonl, also: [coco/comprecap_train.jsonl]}

benchmarks:
  narratives: {task: long-retrieval, path: coco/narratives_test.jsonl, overflow: cut}
  comprecap: {task: long-retrieval, path: coco/comprecap_test.jsonl, overflow: cut}
  did-bench: {task: long-retrieval, path: did_bench/long_test.jsonl, overflow: cut}
  short: {task: retrieval, path: coco/narratives_test.jsonl}
  cifar100: {task: classification, protocol: cifar100, path: cifar100/test}

ablations:
  seeds: [0, 1, 2]
  studies:
    clip:
      question: What does the default recipe gain and lose on CLIP B/32?
      benchmarks: [narratives, comprecap, did-bench, short, cifar100]
      cells:
        pretrained: &b32 {backbone: "ViT-B-32-quickgelu:openai"}
        HyFL: {<<: *b32, recipe: hyfl}
    siglip:
      question: And on SigLIP, the default backbone?
      benchmarks: [narratives, comprecap, did-bench, short]
      cells:
        pretrained: {}
        HyFL: {recipe: hyfl, seeds: 1}
