"""Failures that are explained to the user in a sentence, with no traceback of ours."""


class HarnessError(Exception):
    """Something went wrong while a trial ran. The message says what, and how to mend it."""

    exit_code = 1


class UsageError(HarnessError):
    """A file, flag or folder cannot be used as given. Raised before work starts."""

    exit_code = 2


class StorageError(HarnessError):
    """A disk or a store failed, which says nothing of the trial that was using it."""


class InvalidHP(Exception):
    """Raised by a trial to reject its hyperparameters. A search goes on without it."""


def add_note(error: BaseException, note: str) -> None:
    """As Python's own method, which 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]
