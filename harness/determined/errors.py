"""`determined.errors`, and the way that what we lack is refused."""

from collections.abc import Sequence
from typing import Any, NoReturn

from harness.errors import HarnessError, UsageError
from harness.project import ObjectNotFound

_SUPPORTED = "only PyTorchTrial, the Core API and DetCallback are"
BUILD_MODEL = (
    "Determined dropped it in 0.14. Call `context.wrap_model` and `wrap_optimizer` in the trial's "
    "constructor; that trial loads the old checkpoints"
)


class InvalidExperimentException(HarnessError):
    """The trial cannot be trained as it is written."""


class InvalidConfigurationException(InvalidExperimentException):
    """The experiment's settings do not suit the trial."""


class Unsupported(ObjectNotFound, ImportError):
    """A part of Determined that has no counterpart here."""

    def __init__(self, name: str, advice: str = _SUPPORTED) -> None:
        super().__init__(f"{name} is not supported: {advice}. See docs/from-determined.md.")


def refuse_build_model(trial: Any, models: Sequence[Any]) -> None:
    """Before 0.14, Determined built the model and the optimizer, and passed the model around."""
    if hasattr(trial, "build_model") and not models:
        raise Unsupported("Determined's build_model API", BUILD_MODEL)


def own_loop_error(action: str) -> UsageError:
    return UsageError(
        "The script has a loop of its own, in which the harness has no part, so it cannot "
        f"{action}. `harness run --test` tries the script; `harness.init()` makes such a loop "
        "exact."
    )


class Absent:
    """May be imported and named in annotations, since projects do that without using it."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{self._name}.{name}", self._advice)

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        raise Unsupported(self._name, self._advice)

    __mro_entries__ = __call__
