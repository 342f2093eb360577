"""Runs Determined's projects: those of PyTorchTrial, of the Core API, and plain scripts.

The names here are those of `import determined as det`, which leads here while a trial runs.
"""

import lazy_loader

from harness.errors import InvalidHP

__all__ = [
    "LOG_FORMAT",
    "ClusterInfo",
    "InvalidHP",
    "TrialInfo",
    "core",
    "get_cluster_info",
    "import_from_path",
]

__version__ = "0.38.1"
"""The release of Determined whose interface this is."""

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

# The names in __init__.pyi load on first use: a native project needs none of them.
__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
