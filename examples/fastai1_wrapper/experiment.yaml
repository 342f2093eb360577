name: fastai1-wrapper
entrypoint: trial:FromRecipe
hyperparameters:
  global_batch_size: 32
optimizers:
  main:
    recipe: optim_wrapper:OptimWrapper  # any module:callable beside this file
    args:
      opt:  # an optimizer, built first
        recipe: torch.Adam
        args: {lr: 2e-2, betas: [0.9, 0.99]}
      wd: 0.1
    schedule: cosine
optimizations:
  aggregation_frequency: 2
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}
