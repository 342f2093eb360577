name: fastai-learner
entrypoint: python train.py
hyperparameters:
  epochs: 3
resources:
  slots_per_trial: 2
searcher:
  metric: accuracy
  smaller_is_better: false
min_checkpoint_period: {batches: 10}
