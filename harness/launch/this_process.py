"""Makes the running process a rank, where the harness has not launched it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch.distributed as dist

from harness.collectives import Collectives
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo
from harness.job import Interrupted
from harness.launch.external import external_launch
from harness.launch.failure import StoppedAtRendezvous, raised
from harness.launch.joining import join
from harness.launch.judge import Judge
from harness.launch.output import RankOutput, redirect_output
from harness.launch.placement import Placement
from harness.launch.signals import StopRequest, graceful_stop
from harness.launch.store import store_of_group, store_of_launch
from harness.launch.streams import lossy_streams
from harness.launch.watchdog import Watchdog


@contextmanager
def as_rank(
    placement: Placement, *, log_dir: Path | None = None, wrap_errors: bool = False
) -> Iterator[Collectives]:
    """Joins the ranks of the script's own torch.distributed group, or else of an external launch.

    With neither, the process is a rank alone. `placement.ranks` and `hosts` are not read.

    Of several ranks, each keeps its output in `log_dir`, and leaves the block when all are through.
    A failure elsewhere raises `RankFailure`, or ends the process if it is stuck. The block's own
    exception passes unchanged, unless `wrap_errors` makes it a `RankFailure` too.
    """
    heartbeat = Heartbeat()
    with ExitStack() as stack:
        stack.enter_context(lossy_streams())
        if has_group := dist.is_initialized() and dist.get_world_size() > 1:
            store = store_of_group(placement.start_timeout)
        elif launch := external_launch():
            store = store_of_launch(launch, placement.start_timeout)
        else:
            yield join(placement, RankInfo(), heartbeat, Rendezvous(), tune=False)
            return

        rank_info = store.rank_info
        output = stack.enter_context(closing(RankOutput(rank_info.rank, log_dir)))
        watchdog = Watchdog(store, heartbeat, Judge(placement))
        if log_dir:
            stack.enter_context(redirect_output(rank_info.rank, log_dir))
        try:
            collectives = join(placement, rank_info, heartbeat, store.rendezvous, not has_group)
            stack.callback(collectives.group.stop_watching)
            watchdog.status.joined = True
            yield collectives
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and not error.code
            if (is_success or isinstance(error, Interrupted)) and not wrap_errors:
                _finish(watchdog, collectives)
                raise
            failure = raised(error, rank_info, heartbeat.read())
            output.log(f"{failure}\n".encode(errors="replace"))
            verdict = watchdog.end(failure) or failure
            if isinstance(error, StoppedAtRendezvous):
                raise
            if failure.secondary or (wrap_errors and not isinstance(error, KeyboardInterrupt)):
                raise verdict from None
            raise
        _finish(watchdog, collectives)


@contextmanager
def heeding_signals(collectives: Collectives) -> Iterator[StopRequest]:
    """Inside the block, a stop signal sets `heartbeat.stop_requested`."""
    with graceful_stop() as stop:
        stop.listeners.append(collectives.heartbeat.request_stop)
        if stop.requested:
            collectives.heartbeat.request_stop()
        yield stop


def _finish(watchdog: Watchdog, collectives: Collectives) -> None:
    collectives.group.move_on()
    if verdict := watchdog.end(None):
        raise verdict
    collectives.close()
