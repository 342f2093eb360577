"""A PyTorch trial harness that gives a serial loop's weights on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.errors import HarnessError, InvalidHP, UsageError

if TYPE_CHECKING:
    from harness.api.evaluating import evaluate
    from harness.api.running import run
    from harness.experiment.result import Result, TrialResult
    from harness.training.callbacks import Callback
    from harness.training.context import TrialContext
    from harness.training.data.loader import DataLoader
    from harness.training.offline import load_trial
    from harness.training.reducers import MetricReducer, Reducer
    from harness.training.schedulers import LRScheduler
    from harness.training.trial import Trial

__all__ = [
    "Callback",
    "DataLoader",
    "HarnessError",
    "InvalidHP",
    "LRScheduler",
    "MetricReducer",
    "Reducer",
    "Result",
    "Trial",
    "TrialContext",
    "TrialResult",
    "UsageError",
    "evaluate",
    "load_trial",
    "run",
]

# Imported on first use, so that the command line can answer without loading torch.
_HOMES = {
    "Callback": "training.callbacks",
    "DataLoader": "training.data.loader",
    "LRScheduler": "training.schedulers",
    "MetricReducer": "training.reducers",
    "Reducer": "training.reducers",
    "Result": "experiment.result",
    "Trial": "training.trial",
    "TrialContext": "training.context",
    "TrialResult": "experiment.result",
    "evaluate": "api.evaluating",
    "load_trial": "training.offline",
    "run": "api.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
