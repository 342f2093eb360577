"""Keeps an engine running for whichever optimizers the script has."""

import atexit
import gc
import threading
from contextlib import ExitStack, closing
from itertools import count
from weakref import WeakValueDictionary

import torch

from harness.horovod.advice import reworded_errors
from harness.horovod.passes import OptimizerEntry, ScriptEngine, owners_among, reached_by
from harness.horovod.ranks import Intent, ranks
from harness.torch_internals import BackwardCall, intercept_backward, is_in_backward


class Driver:
    """Starts an engine on first need, and anew when the optimizers or their parameters change.

    So the engine never sees weights that the script has yet to broadcast, nor keeps a model that
    the script has let go of.
    """

    def __init__(self) -> None:
        self.running: ScriptEngine | None = None
        self._entries: WeakValueDictionary[int, OptimizerEntry] = WeakValueDictionary()
        self._numbers = count()
        self._listening = ExitStack()

    def add(self, entry: OptimizerEntry) -> None:
        self.stop()
        # The newest is kept, for a script that goes on to step the optimizer that it passed in.
        self._entries[next(self._numbers)] = self._newest = entry
        self._listening.enter_context(intercept_backward(self._on_backward))

    def stop(self) -> None:
        self._listening.close()
        self.running = None

    def engine(self) -> ScriptEngine:
        """All ranks call this together, since it may have to start one."""
        if self._needs_start():
            ranks.tally(Intent(starts=1))
            self._start()
        assert self.running
        return self.running

    @torch.compiler.disable
    def make_way(self, *, joins: bool = False) -> None:
        """Before a collective of the script's own, release ranks that wait in a backward pass."""
        is_aside = is_in_backward() or threading.current_thread() is not threading.main_thread()
        if is_aside or not self._entries:
            return
        with reworded_errors(), torch.inference_mode(False):
            while True:
                found = ranks.tally(Intent(in_collective=not joins))
                if found.starts:
                    self._start()
                elif found.in_backward and self.running:
                    self.running.add_share(found)
                else:
                    return

    def _needs_start(self) -> bool:
        return not self.running or self.running.is_outdated(self._entries.values())

    @torch.compiler.disable
    def _on_backward(self, call: BackwardCall) -> None:
        with reworded_errors():
            # A pass through a model of one rank's own must not wait for the others.
            if self._needs_start() and reached_by(call, owners_among(self._entries.values())):
                self.engine()
            return self.running.backward(call) if self.running else call.run()

    def _start(self) -> None:
        self.stop()
        gc.collect()  # An earlier engine has cycles, which keep its optimizers.
        entries = dict(self._entries)
        devices = (p.device for each in entries.values() for p in each.family.parameters())
        collectives = ranks.collectives_on(max(devices, key=lambda device: device.type != "cpu"))
        # What one rank has let go of will never be stepped again.
        kept = set(entries).intersection(*collectives.allgather_object(set(entries)))
        self._entries = WeakValueDictionary({number: entries[number] for number in sorted(kept)})
        engine = ScriptEngine(collectives, list(self._entries.values()), self._on_backward)
        self.running = self._listening.enter_context(closing(engine))


driver = Driver()
atexit.register(driver.stop)
