"""Opens pdb where the user's code failed."""

from __future__ import annotations

import pdb
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from harness.errors import HarnessError
from harness.launch.tracebacks import is_ours, user_traceback
from harness.project import enter_project


@contextmanager
def post_mortem(project: Path) -> Iterator[None]:
    """An exception that passed through the user's code opens pdb there. The command then fails."""
    try:
        yield
    except Exception as error:
        stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_explained = isinstance(error, HarnessError) and not any(map(_is_users, stack))
        # PyCharm's debugger and VS Code's are both pydevd, which stops at the exception by itself.
        if is_explained or "pydevd" in sys.modules:
            raise
        with enter_project(project):  # A script's file name is relative to it.
            print(user_traceback(error), file=sys.stderr, flush=True)
            if sys.stdin is not None:
                debugger = _PostMortem()
                debugger.reset()
                debugger.interaction(None, error.__traceback__)
        failure = HarnessError("The trial failed.")
        failure.exit_code = error.exit_code if isinstance(error, HarnessError) else 1
        raise failure from error


class _PostMortem(pdb.Pdb):
    """Starts in the user's innermost frame. `down` leads on into the library that raised."""

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, innermost = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        if own := [place for place, frame in enumerate(frames) if _is_users(frame)]:
            return stack[own[0] :], own[-1] - own[0]
        return stack, innermost


def _is_users(frame: FrameType) -> bool:
    from harness.training.held.walk import is_library_module  # Imports torch.

    file = frame.f_code.co_filename
    return not (is_ours(file) or is_library_module(frame.f_globals.get("__name__"), file))
