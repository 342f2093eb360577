name: finetune-resnet
entrypoint: trial:FineTuning
data: {image_size: 32, training_images: 1024, validation_images: 360}
hyperparameters:
  global_batch_size: 64
  model: resnet18.a1_in1k
optimizers:
  main:
    recipe: fastai.Adam
    args:
      lr: slice(1e-3, 1e-2)  # discriminative rates: the lowest for the first group
      wd: 0.01
    groups:
      - {name: early, match: [conv1, bn1, layer1, layer2]}
      - {name: late, match: [layer3, layer4]}
      - {name: head, match: fc}
    no_decay: [norms, biases]
    freeze_to: {0: -1, 1: 0}  # the head and the norm layers for one epoch, then everything
    schedule: {name: one_cycle, pct_start: 0.4}
resources: {slots_per_trial: 2, share_gpus: true}
searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 4}
min_validation_period: {epochs: 1}
