"""The run that a script joins: one that a command has made for it, or else its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.job import Job, Observer, Outcome
from harness.project import enter_project
from harness.script.command import ScriptCommand
from harness.training.loop import Loop
from harness.training.run_state import RunState
from harness.training.session import Session
from harness.training.threads import settled_threads


@dataclass
class ScriptHost:
    """One rank's run, for a script to train in. It knows nothing of models."""

    run: RunState
    make_session: Callable[[RunState, Any, Any], Session] = Session
    make_loop: Callable[[Session], Loop] = Loop
    """`harness check` and `harness verify` put their own in place of these two."""
    outcome: Outcome | None = None
    """Set on all ranks by the layer that trains, once it has ended."""
    is_managed: bool = True
    """Whether a command of ours has started the script, and not `python` or a launcher."""
    has_called_init: bool = False
    """Whether the script has entered `harness.init()`."""
    uses_horovod: bool = False
    """Whether the script has imported `harness.horovod`, and so needs no `harness.init()`."""

    @property
    def is_inspected(self) -> bool:
        """Whether `harness check` or `harness verify` runs the script, which must not go far."""
        return self.make_loop is not Loop

    def final_outcome(self) -> Outcome:
        progress = self.run.progress
        return self.outcome or Outcome("completed", progress.batches, progress.metrics)


class StopInspection(BaseException):
    """Ends a script under `harness check` or `verify`, before it can store files of its own."""


_current: ScriptHost | None = None


def current_host() -> ScriptHost | None:
    return _current


@contextmanager
def hosting(host: ScriptHost) -> Iterator[ScriptHost]:
    global _current
    before, _current = _current, host
    try:
        yield host
    finally:
        _current = before


def run_script(host: ScriptHost) -> None:
    """Run the job's entrypoint, whose `harness.init()` then finds `host`."""
    command = ScriptCommand.parse(host.run.config.entrypoint or "")
    with settled_threads(host.run), hosting(host), suppress(StopInspection):
        command.run()
    if not (host.has_called_init or host.uses_horovod):
        raise HarnessError(f"entrypoint: {command.argv[0]} ended without calling `harness.init()`.")


def train(job: Job, collectives: Collectives, observer: Observer) -> Outcome:
    """What each rank of `harness run` does for a script."""
    with enter_project(job.project):
        run_script(host := ScriptHost(RunState(job, collectives, observer)))
    return host.final_outcome()
