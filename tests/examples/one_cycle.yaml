# Learner(opt_func=Adam, splitter=...).fit_one_cycle(n, slice(1e-3, 5e-2), wd=0.1)
entrypoint: trial:FromRecipe
hyperparameters: {global_batch_size: 7}
optimizers:
  main:
    recipe: fastai.Adam
    args:
      lr: slice(1e-3, 5e-2)
      wd: 0.1
    groups: [{match: "0"}, {match: "1"}]
    no_decay: [norms, biases]
    schedule: one_cycle
searcher:
  max_length: {epochs: 4}
