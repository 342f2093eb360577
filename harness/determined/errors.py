"""`determined.errors`, and the way that what we lack is refused."""

from typing import Any, NoReturn

from harness.errors import HarnessError
from harness.project import ObjectNotFound


class InvalidExperimentException(HarnessError):
    """The trial cannot be trained as it is written."""


class InvalidConfigurationException(InvalidExperimentException):
    """The experiment's settings do not suit the trial."""


class Unsupported(ObjectNotFound, ImportError):
    """A part of Determined that has no counterpart here."""

    def __init__(self, name: str, advice: str = "only Determined's PyTorchTrial API is") -> None:
        super().__init__(f"{name} is not supported: {advice}. See docs/from-determined.md.")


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
