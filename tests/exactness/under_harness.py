"""Runs a pattern as a trial."""

from functools import partial

from torch.utils.data import TensorDataset

import harness
from tests.exactness import serial


class PatternTrial(harness.Trial):
    """Is the pattern's kit too."""

    def __init__(self, make, samples, context):
        self.context = context
        self.data = TensorDataset(*serial.make_data(samples))
        self.model = context.wrap_model
        self.backward = context.backward
        self.all_gather = context.distributed.all_gather
        self.clip_and_step = context.step_optimizer
        self.mean = context.distributed.mean
        self.callback = harness.Callback()
        self.pattern = make(self)
        if hook := getattr(self.pattern, "on_validation_start", None):
            self.callback.on_validation_start = hook

    def after_each_step(self, action):
        self.callback.on_optimizer_step_end = lambda optimizer: action()

    def build_callbacks(self):
        return {"pattern": self.callback}

    def optimizer(self, optimizer, frequency=None):
        return self.context.wrap_optimizer(optimizer, aggregation_frequency=frequency)

    def build_training_data_loader(self):
        return harness.DataLoader(self.data, self.context.get_per_slot_batch_size())

    def build_validation_data_loader(self):
        return harness.DataLoader(self.data, len(self.data))

    def train_batch(self, batch, epoch_idx, batch_idx):
        return self.pattern.train(*batch, batch_idx) or {}

    def evaluate_batch(self, batch, batch_idx):
        return {"loss": 0.0}

    def found(self):
        return self.pattern.weights()


def job(
    make,
    frequency,
    *,
    samples=serial.SAMPLES,
    batch_size=serial.BATCH_SIZE,
    batches=serial.BATCHES,
    config=(),
    **optimizations,
):
    settings = dict(getattr(make, "settings", ()), aggregation_frequency=frequency, **optimizations)
    return partial(PatternTrial, make, samples), {
        "hyperparameters": {"global_batch_size": batch_size},
        "optimizations": settings,
        "searcher": {"max_length": {"batches": batches}},
        **dict(config),
    }
