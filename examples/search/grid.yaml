# Two optimizers at three rates each. A trial ends early once its accuracy stops rising.
name: digits-grid
entrypoint: digits_trial:DigitsTrial

hyperparameters:
  global_batch_size: 64
  optimizer: {type: categorical, vals: [torch.AdamW, fastai.RAdam]}
  lr: {type: log, base: 10, minval: -3, maxval: -1, count: 3}
  model: {width: 128, dropout: 0.1}

optimizers:
  main:
    recipe: ${hyperparameters.optimizer}
    args:
      lr: ${hyperparameters.lr}

searcher:
  name: grid
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 20}
  early_stopping: {patience: 3}

min_validation_period: {epochs: 1}
