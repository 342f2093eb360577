"""How ranks talk to each other: Horovod, torch.distributed or one process, behind one interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.collectives.base import CollectiveError, Collectives, Pending
    from harness.collectives.single import SingleProcess

__all__ = ["CollectiveError", "Collectives", "Pending", "SingleProcess"]


def __getattr__(name: str) -> Any:
    # Imported on first use: the launcher and the installer need this package without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "single" if name == "SingleProcess" else "base"
    return getattr(import_module(f"{__name__}.{module}"), name)
