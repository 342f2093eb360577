"""What becomes of a breakpoint in a process that has no terminal."""

import pdb
from typing import Any, NoReturn

from harness.callers import user_line
from harness.errors import UsageError

USE_DEBUG = (
    "a rank has no terminal, so it cannot stop at a breakpoint. Add --debug to `harness run` (from "
    "Python, `debug=True`) to train one rank in your own process. To stop in code that training "
    "does not reach, such as `predict_batch`, call it on `harness.load_trial(RUN)`."
)


def refuse_breakpoints() -> None:
    """`breakpoint()` calls `pdb.set_trace`, unless PYTHONBREAKPOINT names another debugger or 0."""

    def set_trace(*_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"{user_line()}: {USE_DEBUG}")

    pdb.set_trace = set_trace
