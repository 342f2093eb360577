"""Exceptions and stacks as a user wants to read them: their own frames, not ours."""

import contextlib
import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException

_ROOT = Path(__file__).parents[2]
_OURS = tuple(f"{_ROOT / package}/" for package in ("harness", "optimizer_registry"))
_PLUMBING = (
    *("<frozen importlib", "<frozen runpy", "<string>"),
    *(str(module.__file__) for module in (contextlib, importlib, pkgutil)),
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def user_traceback(error: BaseException) -> str:
    whole = TracebackException.from_exception(error)
    remaining = [whole]
    while remaining:
        part = remaining.pop()
        # An exception that our own code raised unawares is our bug, and needs our frames.
        if part.stack and not part.stack[-1].filename.startswith(_OURS):
            part.stack = StackSummary.from_list(_users(part.stack))
        remaining += filter(None, [part.__cause__, part.__context__])
    notes = getattr(error, "__notes__", ()) if sys.version_info < (3, 11) else ()
    return "".join([*whole.format(), *notes]).rstrip()


def dumped_stack(dump: str) -> str:
    """The main thread's frames from faulthandler's dump, which lists them last, innermost first."""
    in_python = dump.partition("C stack trace")[0]  # which follows from Python 3.14 on
    last_thread = in_python.rpartition("(most recent call first):")[2]
    frames = [
        FrameSummary(file, int(line), function)
        for file, line, function in reversed(_DUMPED_FRAME.findall(last_thread))
    ]
    return _formatted(frames)


def thread_stack(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return _formatted(traceback.extract_stack(frame)) if frame else ""


def is_ours(file: str) -> bool:
    """Whether it has our code, or the plumbing through which we call the user's."""
    return file.startswith(_OURS + _PLUMBING)


def _formatted(frames: list[FrameSummary]) -> str:
    return "".join(traceback.format_list(_users(frames) or frames)).rstrip()


def _users(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    return [frame for frame in frames if not is_ours(frame.filename)]
