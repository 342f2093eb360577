name: keypoints
entrypoint: trial:Keypoints
data: {training_images: 320, validation_images: 40}
hyperparameters:
  global_batch_size: 4
optimizers:
  main:
    recipe: torch.AdamW
    args: {lr: 1e-3}
    groups:
      - {match: backbone.body, frozen: true}
    schedule: {name: cosine, warmup: 10}
    clip: {norm: 10.0}
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: keypoint_recall
  smaller_is_better: false
  max_length: {epochs: 1}
scheduling_unit: 20
