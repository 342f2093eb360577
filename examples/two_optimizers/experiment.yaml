name: two-optimizers
entrypoint: trial:TwoOptimizers
hyperparameters:
  global_batch_size: 32
optimizers:
  head:
    recipe: torch.SGD
    args: {lr: 0.1, momentum: 0.9}
  body:
    recipe: torch.Adam
    args: {lr: 3e-3}
optimizations:
  aggregation_frequency: 2
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}
