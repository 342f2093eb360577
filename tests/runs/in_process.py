"""A tiny trial, a serial loop that it must equal, and commands that run it in this process."""

import io
import os
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

import harness
from harness.cli import main
from harness.collectives import SingleProcess

POINTS = torch.linspace(-1, 2, 12, dtype=torch.float64)[:, None]
BEST = 2
FROZEN = torch.arange(5.0)


def make_model():
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def step(model, optimizer, batch, slope):
    loss = (model(batch) - slope * batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def serial(slopes):
    """The weight after a batch for each of `slopes`."""
    model, optimizer = make_model()
    for index, slope in enumerate(slopes):
        step(model, optimizer, POINTS.split(4)[index % 3], slope)
    return model.weight.item()


class Slope(harness.Trial):
    """Its best checkpoint is at batch `BEST`, which is soon not among the latest."""

    before_batch = staticmethod(lambda context, index: None)

    def __init__(self, context):
        self.context = context
        model, optimizer = make_model()
        self.model, self.optimizer = context.wrap_model(model), context.wrap_optimizer(optimizer)

    def build_training_data_loader(self):
        return harness.DataLoader(POINTS, 4)

    def build_validation_data_loader(self):
        return harness.DataLoader(POINTS, 12)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.before_batch(self.context, batch_idx)
        self.batches = batch_idx + 1
        return step(self.model, self.optimizer, batch, self.context.get_hparam("slope"))

    def evaluate_batch(self, batch):
        return {"loss": abs(self.batches - BEST) + self.context.get_trial_id() / 10}


class SlopeWithFrozenWeights(Slope):
    def __init__(self, context):
        super().__init__(context)
        self.model.frozen = torch.nn.Parameter(FROZEN.clone(), requires_grad=False)


def write_project(folder, storage=None, **settings):
    experiment = {
        "entrypoint": f"{__name__}:Slope",
        "hyperparameters": {"global_batch_size": 4, "slope": 1},
        "searcher": {"max_length": {"batches": 6}},
        "resources": {"device": "cpu"},
        "min_validation_period": {"batches": 2},
        "checkpoint_policy": "all",
        "checkpoint_storage": storage,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "experiment.yaml").write_text(yaml.safe_dump(experiment | settings))
    return folder / "experiment.yaml"


@contextmanager
def one_rank_here():
    """All of `harness run` but the launch, which would cost more than the rest."""

    def launch(work, placement, *, on_event=None, **options):
        return [work(SingleProcess(), SimpleNamespace(send=on_event, ask=on_event))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.launch.trial.launch", launch)
        patch.setattr("harness.api.running.warm_up", lambda config: None)
        patch.setattr(os, "fsync", lambda descriptor: None)  # No test here cuts the power.
        yield patch


def command(*words):
    """Its exit code, and all that it printed."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output := io.StringIO()):
        patch.setattr(sys, "argv", ["harness", *map(str, words)])
        patch.setattr("gc.freeze", lambda: None)
        with redirect_stderr(output), pytest.raises(SystemExit) as ending:
            main()
    return SimpleNamespace(code=ending.value.code, text=output.getvalue())


def train(file, output, batches, *overrides):
    settings = f"searcher.max_length.batches={batches}", *overrides
    return command("run", file, "-o", output, "--resume", *(f"--set={each}" for each in settings))


def export(run, *flags):
    """As `command`, with the `weight` that was exported, and what was `frozen`."""
    file = Path(run).parent / "exported.pt"
    result = command("export", run, file, "--force", *flags)
    state = {} if result.code else torch.load(file)
    result.weight, result.frozen = state["weight"].item() if state else None, state.get("frozen")
    return result
