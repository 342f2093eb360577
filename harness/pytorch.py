"""`determined.pytorch` under our name, for projects that would rather change one import."""

from harness.determined import pytorch as _names
from harness.determined.pytorch import *  # noqa: F403

__all__ = _names.__all__
