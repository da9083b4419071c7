# For a classroom: fewer scenes and steps. See docs/teaching.md.
extends: quick
name: class

data:
  scenes: {train: 48, test: 32}

benchmarks:
  long: {task: long-retrieval, path: test.jsonl, perturbations: [drop50], perturbation_seeds: 1, overflow: cut}
  short: {task: retrieval, path: test.jsonl}
  pairs: {task: negation-pairs, path: test.jsonl}
  mcq: {task: mcq, path: mcq.csv}
  negated: {task: retrieval, path: negated.jsonl}
  far: {task: long-retrieval, path: far.jsonl, limit: 16, overflow: cut}

hyfl: {batch_size: 16, epochs: 3}
hanclip: {batch_size: 8}
absence: {batch_size: 4, steps: 32}
