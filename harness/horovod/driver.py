"""Keeps an engine running for whichever optimizers the script has."""

import atexit
import gc
from contextlib import ExitStack, closing
from itertools import count
from weakref import WeakValueDictionary

import torch

from harness.horovod.advice import reworded_errors
from harness.horovod.passes import Member, ScriptEngine, owners_among, reached_by
from harness.horovod.ranks import collectives_on
from harness.torch_internals import BackwardCall, intercept_backward


class Driver:
    """Starts an engine on first need, and anew when the optimizers or their parameters change.

    So the engine never sees weights that the script has yet to broadcast, nor keeps a model that
    the script has let go of.
    """

    def __init__(self) -> None:
        self.running: ScriptEngine | None = None
        self._members: WeakValueDictionary[int, Member] = WeakValueDictionary()
        self._numbers = count()
        self._listening = ExitStack()

    def add(self, member: Member) -> None:
        self.stop()
        # The newest is kept, for a script that goes on to step the optimizer that it passed in.
        self._members[next(self._numbers)] = self._newest = member
        self._listening.enter_context(intercept_backward(self._on_backward))

    def stop(self) -> None:
        self._listening.close()
        self.running = None

    def engine(self) -> ScriptEngine:
        """All ranks call this together, since it may have to start one."""
        if self._needs_start():
            self.stop()
            self.running = self._listening.enter_context(closing(self._start()))
        assert self.running
        return self.running

    def _needs_start(self) -> bool:
        return not self.running or self.running.is_outdated(self._members.values())

    @torch.compiler.disable
    def _on_backward(self, call: BackwardCall) -> None:
        with reworded_errors():
            # A pass through a model of one rank's own must not wait for the others.
            if self._needs_start() and reached_by(call, owners_among(self._members.values())):
                self.engine()
            return self.running.backward(call) if self.running else call.run()

    def _start(self) -> ScriptEngine:
        gc.collect()  # An earlier engine has cycles, which keep its optimizers.
        members = dict(self._members)
        devices = (p.device for each in members.values() for p in each.family.parameters())
        collectives = collectives_on(max(devices, key=lambda device: device.type != "cpu"))
        # What one rank has let go of will never be stepped again.
        kept = set(members).intersection(*collectives.allgather_object(set(members)))
        self._members = WeakValueDictionary({number: members[number] for number in sorted(kept)})
        return ScriptEngine(collectives, list(self._members.values()), self._on_backward)


driver = Driver()
atexit.register(driver.stop)
