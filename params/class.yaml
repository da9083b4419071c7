# For a classroom: fewer scenes and steps. See docs/teaching.md.
extends: quick
name: class

data:
  scenes: {train: 48, test: 30}

benchmarks:
  long: {task: long-retrieval, path: test.jsonl, perturbations: [drop50], perturbation_seeds: 1, overflow: cut}
  short: {task: retrieval, path: test.jsonl}
  pairs: {task: negation-pairs, path: test.jsonl}
  mcq: {task: mcq, path: mcq.csv}
  negated: {task: retrieval, path: negated.jsonl}
  far: {task: long-retrieval, path: far.jsonl, limit: 16, overflow: cut}

hyfl: {batch_size: 16, epochs: 2}
hanclip: {batch_size: 16}
absence: {rows: 24, batch_size: 12, epochs: 10, warmup_steps: 4}
