"""What a trial holds beside its wrapped models and optimizers: stored if it can be, else named.

Start at `keeping.py`. `walk.py` finds what is held, `summary.py` says whether it has changed, and
`changes.py` takes changes out and puts them back. `hyperparameters.py` sees to schedulers and to
optimizers' settings.

Limits: the walk ends after 2,000 objects beside modules, and skips the objects in a container of
over 500. A value of over 4,096 elements is compared by a sample and by torch's count of writes. A
changed value of over 500,000 items, or of over 64 MB in the data, is named and not stored. A data
set's cache is an attribute with `cache` in its name, or one that changes as an epoch's first batch
is loaded and holds objects, over 1 MB or over 2,000 items.
"""

from harness.training.held.keeping import HeldState

__all__ = ["HeldState"]
