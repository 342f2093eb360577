"""Where the user's code is, for a message about it."""

import sys
from os.path import basename
from types import FrameType

_LIBRARIES = {"harness", "optimizer_registry", "torch", "contextlib"}
_LIBRARIES |= {"torchmetrics", "lightning_utilities"}


def user_line() -> str:
    """The innermost running line that is neither ours nor a library's, as in `trial.py:12`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "the trial"
