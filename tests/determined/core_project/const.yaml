name: core
entrypoint: python3 -m determined.launch.torch_distributed python3 regression.py
hyperparameters: {lr: 0.1}
searcher: {name: single, metric: error, max_length: 12}
checkpoint_storage: {save_trial_latest: 9}
