name: multitask
entrypoint: trial:Multitask
hyperparameters:
  global_batch_size: 256
optimizers:
  main:
    recipe: torch.AdamW
    args: {lr: 1e-2}
    schedule: one_cycle
    combine: pcgrad  # compare with: --set optimizers.main.combine=sum
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 5}
