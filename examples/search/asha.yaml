# 32 random trials, of which the poor ones stop after 1 epoch or after 4.
name: digits-asha
entrypoint: digits_trial:DigitsTrial

hyperparameters:
  global_batch_size: 64
  optimizer: {type: categorical, vals: [torch.AdamW, torch.RMSprop, torch.SGD]}
  lr: {type: log, base: 10, minval: -4, maxval: 0}    # exponents: from 1e-4 to 1
  model:
    width: {type: int, minval: 16, maxval: 256}
    dropout: {type: double, minval: 0, maxval: 0.5}

optimizers:
  main:
    recipe: ${hyperparameters.optimizer}
    args:
      lr: ${hyperparameters.lr}

searcher:
  name: adaptive_asha    # also try random and tpe
  mode: aggressive
  max_trials: 32
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 16}

min_validation_period: {epochs: 1}
