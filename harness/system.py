"""This process's environment, and the output of other programs."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from subprocess import DEVNULL


@contextmanager
def temporary_environment(variables: Mapping[str, str] = {}) -> Iterator[None]:
    """Sets `variables`, and afterwards undoes every change made to `os.environ` since."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def output_of(*command: str, stderr: int = DEVNULL, timeout: float | None = None) -> bytes:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, stdin=DEVNULL, stderr=stderr, timeout=timeout)
    except (OSError, subprocess.SubprocessError):
        return b""
