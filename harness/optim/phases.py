"""The engine's current phase."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness.errors import HarnessError
from harness.optim.interface import EngineObserver, Phase


class Phases:
    """The phase changes only through `enter`, which tells the observers."""

    def __init__(self) -> None:
        self.current = Phase.IDLE
        self.observers: list[EngineObserver] = []
        self._failure: HarnessError | None = None

    @property
    def in_closure(self) -> bool:
        return self.current in (Phase.CLOSURE, Phase.REPLAY)

    @contextmanager
    def enter(self, phase: Phase) -> Iterator[None]:
        outer, self.current = self.current, phase
        try:
            if self.observers:
                with ExitStack() as stack:
                    for observer in self.observers:
                        stack.enter_context(observer.around(phase))
                    yield
            else:
                yield
        except HarnessError as error:
            self._failure = error
            raise
        finally:
            self.current = outer

    def raise_swallowed(self) -> None:
        """A trial's `except Exception` must not turn a refusal into silently wrong weights."""
        if self._failure:
            raise self._failure

    def forget_failure(self) -> None:
        self._failure = None
