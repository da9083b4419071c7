# The benchmarks and studies of a parameter file that lists none. Their files are those of the generated scenes.
benchmarks:
  long: {task: long-retrieval, path: test.jsonl, perturbations: [drop50, no_first], perturbation_seeds: 1}
  short: {task: retrieval, path: test.jsonl}
  pairs: {task: negation-pairs, path: test.jsonl}
  mcq: {task: mcq, path: mcq.csv}
  negated: {task: retrieval, path: negated.jsonl}
  far: {task: long-retrieval, path: far.jsonl, limit: 32}

# Generated scenes always bring this one, whatever benchmarks the file lists.
hierarchy: {task: hierarchy, path: chains.jsonl, split: test}

studies:
  hyfl_terms:
    question: Does each of HyFL's terms help, and does the geometry?
    recipe: hyfl
    benchmarks: [long, short]
    # With the paper's weights, only the long captions would have a say in so few steps.
    set: {steps: 8, short_weight: 0.5, distill_weight: 3, cone_constant: 0.1, entailment_weight: 0.5, entropy_weight: 1000}
    cells:
      all terms: {}
      stretched only: {steps: 0, geometry: euclidean}
      no long: {long_weight: 0}
      no short: {short_weight: 0}
      no distill: {distill_weight: 0}
      no entailment: {entailment_weight: 0}
      Euclidean control: {geometry: euclidean, against: no entailment}
      paper's lift: {lift: paper}
      paper's lift, no entropy: {lift: paper, entropy_weight: 0, against: paper's lift}
  hanclip_terms:
    question: Does each of HANCLIP's terms help, and does the geometry?
    recipe: hanclip
    benchmarks: [pairs, short]
    # The top layers are enough for the training task. At this temperature each term has a gradient, even at alpha 1.
    set: {layers: 2, steps: 24, lr: 5.0e-3, temperature: 0.03, alpha: 1}
    cells:
      all terms: {}
      no text to image: {text_to_image_weight: 0}
      no image to text: {image_to_text_weight: 0}
      no text to text: {text_to_text_weight: 0}
      no angular: {alpha: 0}
      Euclidean control: {geometry: euclidean}
