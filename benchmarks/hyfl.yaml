# Chooses HyFL's defaults and the settings of the preset `long_captions`, by cross-validation on its training photos.
# CIFAR-100 needs class folders of training images in data/cifar100/train, and is otherwise left out.
#   hyplib fetch long_captions
#   python benchmarks/folds.py data
#   for fold in 0 1 2; do hyplib run benchmarks/hyfl.yaml --set data.root=data/folds/$fold --out runs/fold$fold; done
name: hyfl_settings
backbone: ViT-B-32-quickgelu:openai
notebooks: [4]
trainer: {shared_layers: null}

data:
  train: {path: narratives_train.jsonl, also: [comprecap_train.jsonl]}

benchmarks:
  narratives: {task: long-retrieval, path: narratives_validation.jsonl, overflow: cut, perturbations: [drop50], perturbation_seeds: 2}
  comprecap: {task: long-retrieval, path: comprecap_validation.jsonl, overflow: cut}
  short: {task: retrieval, path: narratives_validation.jsonl}
  cifar100: {task: classification, path: ../../cifar100/train}

ablations:
  studies:
    depth:
      question: What should the recipe train, and at what rate?
      recipe: hyfl
      benchmarks: [narratives, comprecap, short, cifar100]
      cells:
        pretrained: {recipe: pretrained}
        the top text layer: {layers: 1, lr: 1.0e-2}
        "text adapters, 1e-3": {lr: 1.0e-3}
        "text adapters, 3e-3": {lr: 3.0e-3}
        "the text tower, 1e-5": {tuning: full, lr: 1.0e-5}
        "the text tower, 3e-5": {tuning: full, lr: 3.0e-5}
        "adapters on both, 1e-3": {towers: both, lr: 1.0e-3}
        "adapters on both, 3e-3": {towers: both, lr: 3.0e-3}
        "both towers, 1e-5": {towers: both, tuning: full, lr: 1.0e-5}
    preset:
      question: Which schedule suits the preset long_captions?
      recipe: hyfl
      benchmarks: [narratives, comprecap, short]
      set: {backbone: "ViT-B-16-quickgelu:openai", stretch: 4, towers: both, tuning: full, layers: null, lr: 1.0e-5, warmup_steps: 5}
      cells:
        the paper's: {epochs: 2, temperature: 0.07}
        four epochs: {epochs: 4}
        with perturbed captions: {epochs: 4, perturb: [drop50]}
