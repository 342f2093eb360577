name: experiment
description: ''
labels: []
data: {}
hyperparameters:
  global_batch_size: 7
optimizers: {}
optimizations:
  aggregation_frequency: 3
  average_aggregated_gradients: true
  reduce: auto
  precision: fp32
  non_finite_loss: stop
  sync_batch_norm: false
  gradient_compression: false
  compile: false
  shard_optimizer: false
  tensor_fusion_threshold: 25.0
resources:
  slots_per_trial: 1
  device: auto
  share_gpus: false
distributed:
  backend: auto
  timeout: 1800.0
  hosts: []
searcher:
  name: single
  metric: loss
  smaller_is_better: true
  max_length:
    batches: 14
  max_concurrent_trials: 16
  mode: standard
  divisor: 4.0
  max_rungs: 5
  bracket_rungs: []
reproducibility:
  experiment_seed: 0
scheduling_unit: 100
min_checkpoint_period:
  batches: 7
perform_initial_validation: false
checkpoint_policy: best
checkpoint_storage:
  save_trial_latest: 2
  save_trial_best: 1
max_restarts: 0
callbacks: {}
environment:
  environment_variables: []
