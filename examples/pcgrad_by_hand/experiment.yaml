name: pcgrad-by-hand
entrypoint: trial:ThreeQuestions
hyperparameters:
  global_batch_size: 32
  lr: 1e-2
optimizations:
  aggregation_frequency: 2
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}
