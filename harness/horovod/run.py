"""What a script owes to the `harness run` that has started it. Without one, this does nothing."""

import sys
from time import monotonic

import horovod.torch as hvd
import torch

from harness import randomness
from harness.callers import user_line
from harness.collectives.heartbeat import Heartbeat
from harness.config.models import Optimizations
from harness.errors import UsageError
from harness.horovod.advice import for_a_script
from harness.job import Interrupted, Outcome, Progress, Started
from harness.script.host import ScriptHost, current_host

_SECONDS_BETWEEN_UPDATES = 0.5


class EnclosingRun:
    """Shows a script's steps to the launcher, and ends the script on a signal."""

    def __init__(self) -> None:
        self._has_begun, self._next_update = False, 0.0

    def join(self) -> None:
        """As early as can be, and so before the script seeds or draws."""
        if not (host := self._own_host) or host.uses_horovod:
            return
        host.uses_horovod = True
        run = host.run
        if run.collectives.size > 1 and not hvd.is_initialized():
            cause = run.collectives.notice or "Set distributed.backend: horovod."
            raise UsageError(f"harness.horovod needs ranks that use Horovod. {cause}")
        # The ranks start from one seed, but a script that sets none expects each to draw its own.
        if torch.initial_seed() == run.job.seed:
            randomness.seed_all(randomness.derive(run.job.seed, run.collectives.rank))

    def begin_training(self) -> None:
        """Refuse what the run asks and a script cannot give, and announce the start."""
        if (host := current_host()) and host.run.engine.models:
            raise UsageError(
                f"{user_line()}: `harness.init()` reduces this script's gradients already. Use "
                "`context.wrap_optimizer` in place of `hvd.DistributedOptimizer`."
            )
        if not (host := self._own_host) or self._has_begun:
            return
        self._has_begun = True
        run, config = host.run, host.run.config
        if run.job.test or host.is_inspected:
            raise UsageError(
                "A Horovod script has its own length and data, so it can be run, but not tested, "
                "checked or verified. Use `harness run`, or move its loop to `harness.init()`."
            )
        if config.searcher.name != "single":
            raise UsageError(
                "A Horovod script takes no hyperparameters and reports no metric, so it cannot be "
                "searched. Remove `searcher`, or move its loop to `harness.init()`."
            )
        in_effect = Optimizations(
            tensor_fusion_cycle_time=config.optimizations.tensor_fusion_cycle_time
        )
        if config.optimizers or config.optimizations != in_effect:
            run.notify("`optimizers` and `optimizations` have no effect on a Horovod script.")
        place = run.collectives
        run.emit(Started(place.name, place.size, place.device.type, 0, None, None))

    def count_step(self) -> None:
        if host := self._own_host:
            host.run.progress.batches += 1
            if (now := monotonic()) >= self._next_update:
                self._next_update = now + _SECONDS_BETWEEN_UPDATES
                host.run.emit(Progress(host.run.progress.batches, 0, 0.0, {}))

    @property
    def is_managed(self) -> bool:
        return bool((host := current_host()) and host.is_managed)

    @property
    def heartbeat(self) -> Heartbeat:
        return host.run.collectives.heartbeat if (host := current_host()) else Heartbeat()

    @property
    def is_asked_to_stop(self) -> bool:
        return bool(self._own_host) and self.heartbeat.stop_requested

    def stop(self) -> None:
        """All ranks call this together."""
        if host := self._own_host:
            host.outcome = Outcome("interrupted", host.run.progress.batches)
        raise Interrupted

    def notify(self, text: str) -> None:
        if host := current_host():
            host.run.notify(for_a_script(text))
        else:
            print(f"harness.horovod: {for_a_script(text)}", file=sys.stderr, flush=True)

    @property
    def _own_host(self) -> ScriptHost | None:
        """The run, unless the script's own `harness.init()` looks after it."""
        return host if (host := current_host()) and not host.has_called_init else None


enclosing_run = EnclosingRun()
