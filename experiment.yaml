name: digits
entrypoint: examples.digits:DigitsTrial
hyperparameters:
  global_batch_size: 32
  lr: 1e-2
optimizers:
  main:
    recipe: fastai.Optimizer
    args:
      lr: ${hyperparameters.lr}
      wd: 0.01
      mom: 0.9
      eps: 1e-5
      cbs: [weight_decay, {average_grad: {dampening: true}}, average_sqr_grad, step_stat, adam_step]
    schedule: one_cycle
optimizations:
  aggregation_frequency: 2
resources:
  slots_per_trial: 2
  share_gpus: true  # so that a machine with one GPU runs this too
distributed:
  shared_memory: false  # so that Horovod sums the gradients, as it would between machines
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 20}
min_validation_period: {epochs: 2}
