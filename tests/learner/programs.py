"""fastai programs. Each takes `wrap`, which changes nothing when it runs alone as the reference.

Nothing of ours is imported.
"""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.learner import data

# isort: split
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import (
    EarlyStoppingCallback,
    ReduceLROnPlateau,
    SaveModelCallback,
    TerminateOnNaNCallback,
)
from fastai.callback.training import GradientAccumulation, GradientClip, ShortEpochCallback
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, Perplexity, accuracy
from fastai.optimizer import (
    Optimizer,
    OptimWrapper,
    average_grad,
    momentum_step,
    ranger,
    weight_decay,
)
from fastai.tabular.learner import tabular_learner
from fastai.text.learner import LMLearner, TextLearner
from fastai.text.models import (
    AWD_LSTM,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    get_language_model,
    get_text_classifier,
)
from fastai.torch_core import params, set_seed

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def run(function, wrap, folder):
    """What it ends with: the weights, the Recorder's figures, and whatever else it returns."""
    set_seed(1)
    learn, *returned = function(lambda learn: wrap(_in_folder(learn, folder)))
    return {"weights": dict(learn.model.state_dict()), "returned": returned, **figures(learn)}


def figures(learn):
    recorder = learn.recorder
    return {
        "values": [list(row) for row in recorder.values],
        "losses": [loss.item() for loss in recorder.losses],
        "rates": [float(rate) for rate in recorder.lrs],
    }


def _in_folder(learn, folder):
    learn.path = folder
    return learn


def body_and_head(model):
    return [params(model[:3]), params(model[3:])]


class DoubleCrossEntropy(nn.CrossEntropyLoss):
    """fastai's own computes in float32."""

    y_int = True


class DoubleSmoothing(Callback):
    """The Recorder starts its average in float32, and cannot add a float64 loss to that."""

    order = 51

    def before_fit(self):
        self.recorder.smooth_loss.val = self.recorder.smooth_loss.val.double()


def classifier(dls=None, dropout=0.0, **options):
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)
    model = nn.Sequential(*layers, nn.Linear(8, 3)).double()
    options = {
        "loss_func": DoubleCrossEntropy(),
        "metrics": [accuracy, F1Score(average="macro")],
        "splitter": body_and_head,
        "lr": 0.05,
    } | options
    return Learner(dls or data.vectors(), model, **options).add_cb(DoubleSmoothing())


@program
def fit(wrap):
    learn = wrap(classifier(wd=0.1))
    learn.recorder.train_metrics = True
    learn.fit(2)
    return (learn,)


@program
def fine_tune(wrap):
    learn = wrap(classifier())
    learn.fine_tune(2, 0.05)
    recorded = figures(learn)  # which evaluating clears
    return learn, recorded, learn.get_preds()[0].tolist(), list(learn.validate())


@program
def optimizer_with_cbs(wrap):
    opt_func = partial(Optimizer, cbs=[weight_decay, average_grad, momentum_step], wd=0.1)
    learn = wrap(classifier(opt_func=opt_func, cbs=GradientClip(0.2)))
    learn.fit_one_cycle(2, slice(0.01, 0.1))
    return (learn,)


@program
def other_optimizers_in_turn(wrap):
    learn = wrap(classifier(opt_func=ranger))
    learn.fit_flat_cos(2)
    learn.opt_func = partial(OptimWrapper, opt=torch.optim.AdamW)
    learn.fit(1, reset_opt=True)
    return (learn,)


@program
def two_learners(wrap):
    first = wrap(classifier())
    first.fit(1)
    second = wrap(classifier())
    second.fit(2)
    first.fit(1)
    return first, figures(second)


@program
def accumulation(wrap):
    learn = wrap(classifier(cbs=[GradientAccumulation(16), GradientClip(0.2)]))
    learn.fit_one_cycle(3, 0.05)
    return (learn,)


@program
def mixup(wrap):
    learn = wrap(classifier(data.weighted()))
    learn.fit(2, cbs=mixing(MixUp))
    return (learn,)


def mixing(kind):
    callback = kind()
    callback.distrib = torch.distributions.Beta(*torch.tensor([0.4, 0.4], dtype=torch.float64))
    return callback


@program
def trackers(wrap):
    watching = SaveModelCallback(), ReduceLROnPlateau(factor=1.5), EarlyStoppingCallback(patience=2)
    learn = wrap(classifier(cbs=[*watching, CSVLogger()]))
    learn.fit(12, 0.5)
    return (learn,)


@program
def lr_find(wrap):
    learn = wrap(classifier())
    suggestion = learn.lr_find(1e-3, 100, num_it=20, show_plot=False).valley
    learn.fit(1, suggestion)
    return learn, suggestion


@program
def mixed_precision(wrap):
    def in_double(pred, y):
        return nn.functional.cross_entropy(pred.double(), y)

    learn = wrap(classifier(loss_func=in_double, cbs=[MixedPrecision(), GradientClip(0.2)]))
    learn.fit(2)
    return (learn,)


class ScalingOnCpu(MixedPrecision):
    """fastai turns its scaler off without a GPU."""

    def before_fit(self):
        super().before_fit()
        self.learn.scaler = torch.amp.GradScaler("cpu", 2.0**126, growth_interval=2)


@program
def loss_scaling_with_overflows(wrap):
    def large(pred, y):
        return 64 * nn.functional.cross_entropy(pred.double(), y)

    learn = wrap(classifier(loss_func=large, cbs=[ScalingOnCpu(), GradientClip(0.2)]))
    learn.fit(3)
    steps = learn.opt.state[learn.model[0].weight]["step"]
    assert 0 < steps < 12
    return learn, steps


@program
def loss_that_mixes_samples(wrap):
    def loss(pred, y):
        weights = torch.tensor([1, 2, 5], dtype=torch.float64)
        summed = nn.functional.cross_entropy(pred, y, weights, reduction="sum")
        return summed.sqrt() + pred.softmax(1).mean(0).square().sum()

    learn = wrap(classifier(loss_func=loss))
    learn.fit(2)
    return (learn,)


@program
def short_epochs(wrap):
    learn = wrap(classifier(data.skipping()))
    learn.fit(1)
    learn.fit(2, cbs=ShortEpochCallback(0.2, short_valid=False))
    return (learn,)


class Recomputing(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class SecondPass(Callback):
    """Runs the model itself, as consistency losses and GANs do."""

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + (self.model[1](-self.pred) + self.pred).mean() ** 2


@program
def batch_norm_in_backward_validation_and_callbacks(wrap):
    learn = classifier(data.vectors(bs=6), splitter=params, cbs=SecondPass())
    first = Recomputing(nn.Linear(4, 3), nn.Tanh(), nn.BatchNorm1d(3, track_running_stats=False))
    learn.model = nn.Sequential(first, nn.BatchNorm1d(3)).double()
    wrap(learn).fit(1)
    return (learn,)


class Squeezing(nn.Sequential):
    """Its output for a single sample has no dimension for the samples."""

    def forward(self, x):
        y = super().forward(x)
        return y.squeeze(), y[:, :1].squeeze()


@program
def squeezed_outputs(wrap):
    def loss(pred, y):
        return (pred[0].reshape(-1, 3).T[1] * pred[1] - y).square().mean() + pred[0][..., 0].mean()

    model = Squeezing(nn.Linear(4, 3)).double()
    learn = wrap(Learner(data.vectors(bs=5), model, loss, cbs=DoubleSmoothing()))
    learn.fit(1)
    return (learn,)


class Spoiling(Callback):
    def after_loss(self):
        if self.train_iter == 5:
            self.learn.loss = self.learn.loss_grad = self.loss_grad * torch.nan


@program
def ended_by_nan(wrap):
    learn = wrap(classifier(cbs=[Spoiling(), TerminateOnNaNCallback(), SaveModelCallback()]))
    learn.fit(3)
    return (learn,)


class InDouble(Callback):
    order = -1

    def before_batch(self):
        self.learn.xb = tuple(x.double() if x.is_floating_point() else x for x in self.xb)


@program
def augmented_images(wrap):
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 3)).double()
    dls, callbacks = data.images(num_workers=2), [InDouble(), CutMix()]
    learn = wrap(Learner(dls, model, metrics=accuracy, cbs=callbacks))
    learn.fit_one_cycle(2, 0.01)
    return (learn,)


@program
def tabular(wrap):
    learn = tabular_learner(data.table(), layers=[8], metrics=accuracy, cbs=InDouble())
    learn.model.double()
    wrap(learn).fit_one_cycle(2, 0.01)
    return (learn,)


@program
def language_model(wrap):
    sizes = {"emb_sz": 6, "n_hid": 8, "n_layers": 2}
    # It drops nothing, but fails if that is its setting.
    model = get_language_model(AWD_LSTM, 10, awd_lstm_lm_config | sizes, drop_mult=1e-15).double()
    options = {"loss_func": CrossEntropyLossFlat(), "metrics": Perplexity(), "alpha": 0, "beta": 0}
    learn = wrap(LMLearner(data.language(), model, **options))
    learn.fit_one_cycle(2, 0.01)
    return (learn,)


@program
def text_classifier(wrap):
    """A rank's texts may all be shorter than the batch's longest, and begin with padding."""
    config = awd_lstm_clas_config | {"emb_sz": 6, "n_hid": 8, "n_layers": 2}
    model = get_text_classifier(AWD_LSTM, 10, 3, 4, config, 1e-15, [4], [0.0]).double()
    options = {"loss_func": CrossEntropyLossFlat(), "metrics": accuracy, "alpha": 0, "beta": 0}
    learn = wrap(TextLearner(data.padded_texts(), model, **options))
    learn.fit(1, 0.01)
    return (learn,)
