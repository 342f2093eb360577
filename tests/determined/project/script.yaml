name: script
hyperparameters:
  global_batch_size: 8
  learning_rate: 5e-2
searcher:
  name: single
  metric: validation_loss
entrypoint: python3 -m determined.launch.torch_distributed python3 train.py --batches 12
