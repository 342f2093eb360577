name: classifier
workspace: research
hyperparameters:
  global_batch_size: 8
  learning_rate: 5e-2
records_per_epoch: 40
searcher:
  name: single
  metric: validation_loss
  smaller_is_better: true
  max_length:
    batches: 12
min_validation_period:
  epochs: 1
min_checkpoint_period:
  batches: 9
checkpoint_policy: none
scheduling_unit: 4
environment:
  image: determinedai/pytorch-ngc:0.38.1
resources:
  resource_pool: a100
bind_mounts:
  - host_path: /datasets
    container_path: /data
entrypoint: model_def:Classifier
