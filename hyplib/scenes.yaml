# The benchmarks and studies of a parameter file that lists none. Their files are named as the generated scenes' are.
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
    cells:
      all terms: {}
      no text to image: {text_to_image_weight: 0}
      no image to text: {image_to_text_weight: 0}
      no text to text: {text_to_text_weight: 0}
      no angular: {alpha: 0}
      Euclidean control: {geometry: euclidean}
