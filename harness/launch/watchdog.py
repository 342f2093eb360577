"""Stands in for the supervisor, inside ranks that the harness has not launched."""

import atexit
import json
import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace

import torch.distributed as dist
from pydantic import TypeAdapter

from harness.collectives.heartbeat import Heartbeat
from harness.launch.children import exit_at_once
from harness.launch.failure import HostLost, RankFailure, StoppedAtRendezvous, qualified_name
from harness.launch.judge import CAUSE_TIMEOUT, STORING_TIMEOUT, Judge, RankStatus
from harness.launch.keepalive import Keepalive
from harness.launch.store import POLL_INTERVAL, RendezvousStore
from harness.launch.streams import flush_output
from harness.launch.tracebacks import thread_stack

_TICK = 0.5
_PATIENCE = CAUSE_TIMEOUT + 2  # Seconds to wait for a rank that may be dead or stuck.
_EXIT_TIMEOUT = 3 * _PATIENCE  # Seconds for the exit handlers, `_sign_off` among them.
# Posts are JSON, not pickles: a launcher's store may be open to the network.
_STATUS, _FAILURE = TypeAdapter(RankStatus), TypeAdapter(RankFailure)


class Watchdog:
    """A thread that posts its rank's status. Rank 0's shows them all to the `Judge`.

    One rank reports the verdict: the one whose exception it is, or else rank 0. A launcher ends
    the job at the first exit, so the others stop only when that rank has had its say.
    """

    def __init__(self, store: RendezvousStore, heartbeat: Heartbeat, judge: Judge) -> None:
        self.status = RankStatus()
        self._store, self._heartbeat, self._judge = store, heartbeat, judge
        self._rank, self._ranks = store.rank_info.rank, range(store.rank_info.size)
        self._keepalive = Keepalive(store, judge.placement.host_timeout)
        self._worker = threading.get_ident()
        self._stderr = os.dup(2)  # The real one, before the rank's output goes to its log.
        self._ended = threading.Event()
        self._deadline = math.inf
        self._verdict: RankFailure | None = None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def end(self, failure: RankFailure | None) -> RankFailure | None:
        """Says how this rank's work ended, and returns what to raise once the launch is judged."""
        self.status = RankStatus(self._heartbeat.read(), True, not failure, failure=failure)
        if failure:
            self._deadline = time.monotonic() + _PATIENCE
        self._ended.set()
        self._thread.join()
        self._keepalive.close()
        os.close(self._stderr)
        if self._verdict:
            _limit_exit(self._verdict.exit_code)
        return self._verdict

    def _watch(self) -> None:
        reporter = None
        try:
            reporter, self._verdict = self._await_verdict()
        except (dist.DistError, TimeoutError):
            lost = RankFailure(f"Rank {self._rank} stopped: it lost contact with rank 0.")
            self._verdict = self.status.failure or lost
        else:
            if reporter == self._rank:
                atexit.register(self._sign_off)  # By then the exception has been printed.
            else:
                self._sign_off(after=reporter)
        # A thread that is stuck in a collective cannot be interrupted, so the process must end.
        # When another rank has failed, its exit usually frees this one to unwind by itself.
        if self._verdict and not self._ended.wait(0 if reporter == self._rank else _PATIENCE):
            flush_output()
            with suppress(OSError):
                os.write(self._stderr, f"{self._verdict}\n".encode(errors="replace"))
            if reporter == self._rank:
                self._sign_off()
            self._await_checkpoint()
            exit_at_once(self._verdict.exit_code)

    def _await_checkpoint(self) -> None:
        deadline = time.monotonic() + STORING_TIMEOUT
        while self._heartbeat.read().is_storing and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)

    def _await_verdict(self) -> tuple[int | None, RankFailure | None]:
        """The rank that reports, and what this one is to say. Both are None if all went well."""
        self._keepalive.open()
        self._post_status()
        while not self._store.posted("verdict", [0]):
            if time.monotonic() > self._deadline:
                raise TimeoutError
            if self._ended.wait(_TICK):
                time.sleep(POLL_INTERVAL)
            self._post_status()
            if self._rank == 0 and self._store.posted("status", self._ranks):
                self._judge_all()
        reporter, fields = json.loads(self._store.read("verdict", [0])[0])
        verdict = fields and _FAILURE.validate_python(fields)
        if verdict and verdict.cause_type == qualified_name(StoppedAtRendezvous):
            verdict = StoppedAtRendezvous()
        elif verdict and reporter != self._rank:
            kind = verdict.cause_type.rpartition(".")[2]
            message = f"Rank {self._rank} stopped: see the {kind} that rank {reporter} reports."
            verdict = replace(verdict, message=message)
        return reporter, verdict

    def _post_status(self) -> None:
        status = self.status
        if not (status.finished or status.failure):
            previous, status.snapshot = status.snapshot, self._heartbeat.read()
            status.stack = thread_stack(self._worker) if status.snapshot == previous else None
        self._store.post("status", json.dumps(asdict(status)))

    def _judge_all(self) -> None:
        self._keepalive.check()  # First, since a rank posts how it has ended before it exits.
        posts = self._store.read("status", self._ranks)
        ranks = [_STATUS.validate_python(json.loads(post)) for post in posts]
        for rank, machine in self._keepalive.lost.items():
            if not ((status := ranks[rank]).finished or status.failure):
                message = (
                    f"Rank 0 lost contact with rank {rank} on {machine} {status.snapshot.place}."
                )
                status.failure = HostLost(message, rank, secondary=True)
        if verdict := self._judge.verdict(ranks):
            reporter = verdict.rank if type(verdict) is RankFailure else 0
            self._store.post("verdict", json.dumps([reporter, asdict(verdict)]))
        elif all(each.finished for each in ranks):
            self._store.post("verdict", json.dumps([None, None]))

    def _sign_off(self, after: int | None = None) -> None:
        with suppress(dist.DistError):  # Rank 0, and the store with it, may be gone.
            if after is not None:
                self._store.posted("done", [after], within=_PATIENCE)
            self._store.post("done")
            if self._rank == 0:  # It may be serving the store, which the others still need.
                others = [rank for rank in self._ranks if rank not in self._keepalive.lost]
                self._store.posted("done", others, within=_PATIENCE)


def _limit_exit(code: int) -> None:
    """Ends the process if its exit is slow: a back end's shutdown may wait for a lost peer."""
    exiting = threading.Event()

    def wait_and_exit() -> None:
        exiting.wait()
        time.sleep(_EXIT_TIMEOUT)
        exit_at_once(code)

    threading.Thread(target=wait_and_exit, name="exit timer", daemon=True).start()
    atexit.register(exiting.set)  # The last to be registered runs first.
