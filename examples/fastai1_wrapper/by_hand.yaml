name: fastai1-wrapper-by-hand
entrypoint: trial:ByHand
hyperparameters:
  global_batch_size: 32
  lr: 2e-2
  wd: 0.1
  lr_decay: 0.995  # per batch
optimizations:
  aggregation_frequency: 2
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}
