"""Learns which of the trial's backward calls are certain to be followed by a step.

Having seen a step follow is not enough, since the next batch may skip it. So the code between the
two calls is read as well: if it has no branch and no other call, nothing can come between them.

The function that calls `backward()` may step and zero through a helper, but no assignment may stand
between the calls, and its callers may have no `except`. With one optimizer and no loss scaling, a
window's buckets then leave during its last backward. If a `zero_grad()` that leaves `None` follows
too, the window needs one copy of the gradients, and otherwise two. A line that later calls
something else ends the run with an error; `reduce: every_backward` is exact for such a trial.
"""

import dis
import inspect
import sys
import zlib
from enum import IntEnum
from functools import lru_cache
from types import CodeType
from typing import Any

from harness.callers import Stack, user_line, user_stack
from harness.errors import HarnessError

# What Python 3.10 to 3.15 run to put a call together. Any other instruction may do anything.
_PREPARING = (
    *("LOAD_", "BUILD_", "BINARY_", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "PUSH_NULL", "POP_TOP"),
    *("PRECALL", "KW_NAMES", "RESUME", "NOP", "COPY_FREE_VARS", "EXTENDED_ARG"),
)
_CATCHING = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH"}
_BROKEN = (
    "the backward call at {} has always been followed by the same calls to step and zero, so its "
    "gradient went into the window at once. This time it failed, those calls changed, or other "
    "code came between. Set `optimizations.reduce: every_backward`."
)


class Follows(IntEnum):
    """What comes straight after a backward call. The values are stored."""

    ANYTHING = 0
    STEP = 1
    ZERO_GRAD = 2
    """After the step, leaving None. So the trial never sees this gradient."""


class CallOrder:
    """One optimizer's. A place in the code is judged the first time that it calls backward."""

    def __init__(self) -> None:
        self._follows: dict[int, Follows] = {}
        self._helpers: dict[str, str] = {}
        """The source of each helper that a judgement rests on, and the name of its module."""
        self._learning: int | None = None
        """The place that is being judged."""
        self._latest: Stack = ()
        """Where the backward call was made, or the latest call since."""
        self._owed: list[Follows] = []
        self._line = ""

    @property
    def is_learning(self) -> bool:
        return self._learning is not None

    @property
    def owes_zero_grad(self) -> bool:
        return self._owed == [Follows.ZERO_GRAD]

    def expected(self) -> Follows | None:
        """After the backward call that is starting. None if it comes from a new place."""
        self._latest = user_stack()
        return self._follows.get(_digest(self._latest))

    def rely_on(self, follows: Follows) -> None:
        """From here on, anything else is an error."""
        self._owed, self._line = list(Follows)[follows:0:-1], user_line()

    def learn(self, is_hopeless: bool) -> None:
        """After a backward call from a new place."""
        self._follows[place := _digest(self._latest)] = Follows.ANYTHING
        # A failure that the trial survives would leave part of a batch in the sums.
        if not (is_hopeless or any(_catches(code) for code, _ in self._latest)):
            self._learning = place

    def note(self, call: Follows) -> None:
        """The trial has made a plain `step()`, a `zero_grad()`, or else come to another point."""
        if not (self._owed or self.is_learning):
            return
        # Read every time, since the same line may come to call another helper.
        before, self._latest = self._latest, user_stack()
        is_straight = _leads_straight(before, self._latest)
        if self._owed and not (self._owed.pop() is call and is_straight):
            self._owed = []
            raise HarnessError(_BROKEN.format(self._line))
        place, self._learning = self._learning, None
        if place is not None and call == self._follows[place] + 1 and is_straight:
            self._follows[place], self._learning = call, place
            for helper, _ in self._latest[len(before) :]:
                module = getattr(inspect.getmodule(helper), "__name__", "")
                self._helpers[_source(helper)] = module

    def state_dict(self) -> dict[str, Any]:
        """It may decide the order of additions, so resuming to the bit needs it."""
        follows = {place: int(each) for place, each in self._follows.items()}
        return {"follows": follows, "helpers": self._helpers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Edited code is judged again. A place's digest sees to that, but for its helpers."""
        if all(text in _source(sys.modules.get(name)) for text, name in state["helpers"].items()):
            self._follows = {place: Follows(each) for place, each in state["follows"].items()}
            self._helpers = dict(state["helpers"])


def _source(code_or_module: Any) -> str:
    try:
        return inspect.getsource(code_or_module)
    except (OSError, TypeError):
        return ""


@lru_cache(256)
def _digest(stack: Stack) -> int:
    """The same in any process, for as long as the code is."""
    facts = [(code.co_code, code.co_names, offset) for code, offset in stack]
    return zlib.crc32(repr(facts).encode())


@lru_cache(256)
def _leads_straight(first: Stack, second: Stack) -> bool:
    """Whether the function that made one call goes on to the other, itself or in a helper."""
    if not first or first == second:  # as for `step_optimizer`, which also zeroes
        return bool(first)
    *callers, (code, start) = first
    rest = second[len(callers) :]
    if list(second[: len(callers)]) != callers or not rest or rest[0][0] is not code:
        return False
    helpers = (_only_prepares(helper, -1, end) for helper, end in rest[1:])
    return start < rest[0][1] and _only_prepares(code, start, rest[0][1]) and all(helpers)


def _only_prepares(code: CodeType, start: int, end: int) -> bool:
    """Whether the instructions between two offsets do nothing but prepare the call at `end`."""
    between = [each for each in dis.get_instructions(code) if start < each.offset <= end][:-1]
    return all(each.opname.startswith(_PREPARING) and each.argval != "grad" for each in between)


def _catches(code: CodeType) -> bool:
    return any(each.opname in _CATCHING for each in dis.get_instructions(code))
