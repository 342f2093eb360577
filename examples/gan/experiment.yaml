name: gan
entrypoint: trial:GAN
hyperparameters:
  global_batch_size: 128
  lr: 2e-3
optimizers:
  generator:
    recipe: torch.Adam
    args:
      lr: ${hyperparameters.lr}
      betas: [0.5, 0.99]
    wrappers: [{ema: {decay: 0.99}}]
  critic:
    recipe: torch.Adam
    args:
      lr: ${hyperparameters.lr}
      betas: [0.5, 0.99]
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: distance
  max_length: {batches: 2000}
min_validation_period: {batches: 500}
