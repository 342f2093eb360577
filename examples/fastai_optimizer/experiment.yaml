name: fastai-optimizer
entrypoint: trial:FromRecipe
hyperparameters:
  global_batch_size: 32
optimizers:
  main:
    recipe: fastai.Optimizer
    args:
      lr: 2e-2
      wd: 0.1
      mom: 0.9
      eps: 1e-5
      cbs: [weight_decay, {average_grad: {dampening: true}}, average_sqr_grad, step_stat, adam_step]
    schedule: cosine
optimizations:
  aggregation_frequency: 2
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}
