"""An ordinary fastai script, but for `harness.init` and `wrap_learner`."""

import numpy as np
from fastai.vision.all import (
    CategoryBlock,
    ConvLayer,
    DataBlock,
    ImageBlock,
    Learner,
    PILImageBW,
    RandomSplitter,
    SaveModelCallback,
    accuracy,
    aug_transforms,
)
from sklearn.datasets import load_digits
from torch import nn

import harness

digits = load_digits()
block = DataBlock(
    blocks=(ImageBlock(PILImageBW), CategoryBlock),
    get_x=lambda number: (digits.images[number] * 15).astype(np.uint8),
    get_y=lambda number: digits.target[number],
    splitter=RandomSplitter(seed=0),
    batch_tfms=aug_transforms(do_flip=False, max_warp=0),
)

with harness.init() as context:
    dls = block.dataloaders(range(len(digits.images)), bs=64, path=context.get_run_folder())
    model = nn.Sequential(
        ConvLayer(1, 16), ConvLayer(16, 32, stride=2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)
    )
    learn = context.wrap_learner(Learner(dls, model, metrics=accuracy))
    rate = learn.lr_find(start_lr=1e-4, num_it=30, show_plot=False).valley
    epochs = context.get_hparams().get("epochs", 3)
    learn.fit_one_cycle(epochs, rate, cbs=SaveModelCallback("accuracy"))
