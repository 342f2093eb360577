"""The engine's current phase."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from harness.errors import HarnessError
from harness.optim.interface import EngineObserver, Phase


class Phases:
    """The phase changes only through `enter`, which tells the observers."""

    def __init__(self) -> None:
        self.current = Phase.IDLE
        self.observers: list[EngineObserver] = []
        self.failure: HarnessError | None = None
        self._is_followed = False

    @property
    def in_closure(self) -> bool:
        return self.current in (Phase.CLOSURE, Phase.REPLAY)

    def add_observer(self, observer: EngineObserver) -> None:
        self.observers.append(observer)
        self._is_followed |= type(observer).around is not EngineObserver.around

    def enter(self, phase: Phase) -> AbstractContextManager[None]:
        return self._observed(phase) if self._is_followed else _InPhase(self, phase)

    def raise_swallowed(self) -> None:
        """A trial's `except Exception` must not turn a refusal into silently wrong weights."""
        if self.failure:
            raise self.failure

    @contextmanager
    def _observed(self, phase: Phase) -> Iterator[None]:
        with _InPhase(self, phase), ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.around(phase))
            yield


class _InPhase:
    """Is entered several times a batch, and costs a fraction of what a generator does."""

    def __init__(self, phases: Phases, phase: Phase) -> None:
        self._phases, self._phase = phases, phase

    def __enter__(self) -> None:
        self._outer, self._phases.current = self._phases.current, self._phase

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._phases.current = self._outer
        if isinstance(error, HarnessError):
            self._phases.failure = error
