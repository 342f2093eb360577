name: finetune-lora
entrypoint: trial:LoraLanguageModel
data: {max_words: 16, training_sentences: 160, validation_sentences: 24}
hyperparameters:
  global_batch_size: 8
  model: distilbert/distilgpt2
  lora_rank: 8
optimizers:
  main:
    recipe: torch.AdamW
    args: {lr: 2e-3, weight_decay: 0.0}
    schedule: cosine
    clip: {norm: 1.0}
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  max_length: {epochs: 1}
perform_initial_validation: true
checkpoint_policy: none  # only the last
