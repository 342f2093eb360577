"""What a trial holds beside its wrapped models and optimizers: stored if it can be, else named.

`walk` finds it, `summary` says whether it has changed, and `Held` stores and restores it.
`hyperparameters` does that for schedulers and optimizers' settings, which may change at a resume.
"""

from harness.training.held.keeping import Held

__all__ = ["Held"]
