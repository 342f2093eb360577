# Sized for a CPU that has to emulate bfloat16. Elsewhere, raise the numbers under `data`.
name: finetune-gpt2
entrypoint: trial:LanguageModel
data: {max_words: 16, training_sentences: 48, validation_sentences: 12}
hyperparameters:
  global_batch_size: 4
  model: distilbert/distilgpt2
optimizers:
  main:
    recipe: torch.AdamW
    args: {lr: 3e-4, weight_decay: 0.01}
    groups:
      - {match: [transformer.wte, transformer.wpe, "transformer.h.[0-3]"], frozen: true}
    no_decay: [norms, biases]
    schedule: cosine
    clip: {norm: 1.0}
optimizations:
  aggregation_frequency: 2
  precision: bf16
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: perplexity
  max_length: {epochs: 1}
perform_initial_validation: true
checkpoint_policy: none  # only the last
