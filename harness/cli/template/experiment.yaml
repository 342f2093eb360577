# yaml-language-server: $schema=experiment.schema.json
name: spirals
entrypoint: trial:SpiralTrial   # module:Class, imported from this folder

hyperparameters:
  global_batch_size: 32         # samples in a batch, over all ranks
  width: 64
  lr: 2e-2                      # to search: {type: log, base: 10, minval: -3, maxval: -1}

optimizers:
  main:
    recipe: torch.AdamW         # `harness recipes` lists the others
    args:
      lr: ${hyperparameters.lr}
      weight_decay: 0.01
    schedule: {name: cosine, warmup: {epochs: 1}}

optimizations:
  aggregation_frequency: 2      # batches per optimizer step

resources:
  slots_per_trial: 1            # ranks; any number of them ends at the same weights

searcher:
  name: single                  # to search: random, with max_trials: 8
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}

min_validation_period: {epochs: 2}
