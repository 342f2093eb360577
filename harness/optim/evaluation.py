"""The weights to evaluate and export, for optimizers that train on other ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness.optim.stepper import Stepper
from harness.optim.update import restore


@contextmanager
def evaluation_weights(steppers: Sequence[Stepper]) -> Iterator[bool]:
    """Switch to an EMA's or a schedule-free optimizer's average. Yields whether any did."""
    switching = [stepper for stepper in steppers if stepper.family.has_evaluation_weights]
    parameters = [parameter for stepper in switching for parameter in stepper.parameters]
    before = [parameter.detach().clone() for parameter in parameters]
    for stepper in switching:
        stepper.family.eval()
        stepper.update.exchange_shards(frozen_too=True)
    try:
        yield bool(switching)
    finally:
        for stepper in switching:
            stepper.family.train()
        # The round trip loses bits, and when it is made must not change the training.
        restore(parameters, before)
