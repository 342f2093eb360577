name: frozen-layers
entrypoint: trial:FrozenLayers
hyperparameters:
  global_batch_size: 32
optimizers:
  main:
    recipe: torch.SGD
    args: {lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 1e-3}
    groups:
      # The trial freezes layer 0 for good. This holds back layer 2 for the first epoch.
      - {match: "2", frozen_until_epoch: 1}
optimizations:
  aggregation_frequency: 2
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}
