"""Trains a fastai `Learner` through a script's loop. Only `context.wrap_learner` imports this.

Every rank runs all of the Learner on the whole batch, under equal generators, but for the model's
forward pass: that takes the rank's rows, and its outputs are gathered (`forward.py`). So losses,
metrics and callbacks see what they see in one process, and none of them needs code of its own.

Start at `mixin.py`, which has the methods that are replaced. `fitting.py` carries them out.
"""

import optimizer_registry.fastai  # noqa: F401  # It imports fastai without torch's notices.
from harness.learner.mixin import wrap

__all__ = ["wrap"]
