name: hugging face
entrypoint: python3 -m determined.launch.torch_distributed python3 hugging_face.py
hyperparameters: {lr: 0.01}
searcher: {name: single, metric: eval_loss}
checkpoint_storage: {save_trial_latest: 9}
