"""Failures that are explained to the user in a sentence, with no traceback of ours."""


class HarnessError(Exception):
    """Something went wrong while a trial ran. The message says what, and how to mend it."""

    exit_code = 1


class UsageError(HarnessError):
    """A file, flag or folder cannot be used as given. Raised before work starts."""

    exit_code = 2


class SettingError(UsageError):
    """A key of the experiment file is at fault, as is found only once the trial is built."""

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {message}")
        self.path, self.message = path, message


class InvalidHP(Exception):
    """Raised by a trial to reject its hyperparameters. A search goes on without it."""
