# Notebooks 08 and 09 on OpenAI's ViT-B/32 and real photos: HierarCaps, and CIFAR-100 under a WordNet tree.
#   hyplib fetch trees
#   hyplib run trees
name: trees
backbone: ViT-B-32-quickgelu:openai
notebooks: [8, 9]
trainer: {shared_layers: null}

data:
  root: data  # laid out as in docs/data.md

hierarchy:
  data: {path: hierarcaps/chains_train.csv, images: coco/val2017}

benchmarks:
  hierarchy: {task: hierarchy, protocol: hierarcaps, path: hierarcaps/hierarcaps_test.csv, images: hierarcaps/test_imgs}
  taxonomy: {task: taxonomy, protocol: cifar100, path: cifar100/test, tree: cifar100_tree.txt}

ablations:
  seeds: [0, 1, 2]
