"""Where the user's code is, for a message about it."""

import sys
from functools import cache
from os.path import basename
from types import CodeType, FrameType

_LIBRARIES = {"harness", "optimizer_registry", "torch", "contextlib"}
_LIBRARIES |= {"torchmetrics", "lightning_utilities"}

Stack = tuple[tuple[CodeType, int], ...]
"""Functions from the outermost in, each with the offset of the instruction that it is running."""


def user_line() -> str:
    """The innermost running line that is neither ours nor a library's, as in `trial.py:12`."""
    frame = _user_frame()
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "the trial"


def user_stack() -> Stack:
    """The user's innermost running function, and its callers as far as they are the user's too."""
    frame, calls = _user_frame(), []
    while frame and not _is_library(frame.f_globals.get("__name__")):
        calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(reversed(calls))


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


@cache
def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
