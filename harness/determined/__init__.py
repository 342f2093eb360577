"""Runs Determined's PyTorchTrial projects.

The names here are those of `import determined as det`, which leads here while a trial runs.
"""

from importlib import import_module
from typing import Any

from harness.determined.cluster import ClusterInfo, TrialInfo, get_cluster_info
from harness.determined.imports import import_from_path
from harness.errors import InvalidHP

__all__ = [
    "LOG_FORMAT",
    "ClusterInfo",
    "InvalidHP",
    "TrialInfo",
    "get_cluster_info",
    "import_from_path",
]

__version__ = "0.38.1"
"""The release of Determined whose interface this is."""

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"


def __getattr__(name: str) -> Any:
    if name not in ("core", "errors", "pytorch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
