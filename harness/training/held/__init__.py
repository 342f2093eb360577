"""What a trial holds beside its wrapped models and optimizers: stored if it can be, else named.

Start at `keeping.py`. `walk.py` finds what is held, `summary.py` says whether it has changed, and
`changes.py` takes changes out and puts them back. `hyperparameters.py` sees to schedulers and to
optimizers' settings.
"""

from harness.training.held.keeping import HeldState

__all__ = ["HeldState"]
