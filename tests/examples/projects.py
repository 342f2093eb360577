"""Makes jobs for `tests.jobs` out of experiment files, so that many projects share one launch."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness.config import load
from harness.project import enter_project, import_object
from tests.jobs import ROOT

EXAMPLES = ROOT / "examples"


def job(file, *overrides, make=None, project=None):
    """`make(trial_class, context)` may stand between the harness and the file's trial."""
    experiment = load(EXAMPLES / file, overrides, project=project)
    return partial(_make_trial, experiment.project, make), experiment.raw


def _make_trial(project, make, context):
    with enter_project(project), _unloading(project):
        trial_class = import_object(context.get_experiment_config()["entrypoint"])
        return make(trial_class, context) if make else trial_class(context)


@contextmanager
def _unloading(project):
    """Every project has a `trial.py`. What was loaded before stays, as it would in a real run."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and Path(file).is_relative_to(project):
                del sys.modules[name]
