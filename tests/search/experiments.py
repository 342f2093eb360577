"""Experiments on `trials.Line`, as mappings."""

import harness
from harness.api.running import run_project
from harness.config import load
from harness.experiment.project import Project
from harness.runs.checkpoints import load_weights

RATES = {"type": "log", "base": 10, "minval": -3, "maxval": -0.5}


def line(searcher=None, hyperparameters=None, **more):
    return {
        "name": "line",
        "entrypoint": "tests.search.trials:Line",
        "hyperparameters": {"global_batch_size": 8, "lr": 0.05, **(hyperparameters or {})},
        "optimizers": {"main": {"recipe": "torch.SGD", "args": {"lr": "${hyperparameters.lr}"}}},
        "searcher": {"max_length": {"batches": 16}, **(searcher or {})},
        "resources": {"device": "cpu"},
        **more,
    }


def loaded(*args, **kwargs):
    return load(line(*args, **kwargs))


def cue(folder, act, batch, trial=1):
    """The `data` section under which a trial will "raise", "wait" or "preempt" at a batch."""
    return {"cue": {"act": act, "trial": trial, "batch": batch, "marker": str(folder / "cued")}}


def run(experiment, output, **options):
    return harness.run(experiment, output=output, quiet=True, **options)


def run_with(work, experiment, output):
    """Runs `work` on the ranks in place of the training loop."""
    project = Project(experiment)
    project.work = work
    return run_project(project, output=output, quiet=True)


def weights(checkpoint):
    return {name: tensor.tolist() for name, tensor in load_weights(checkpoint)[0].items()}
