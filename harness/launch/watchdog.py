"""Finds hangs, disagreements and failed peers from inside a rank that has no keeper."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NoReturn

import torch.distributed as dist

from harness.collectives.heartbeat import Heartbeat, Reading
from harness.launch import failure
from harness.launch.board import Board
from harness.launch.failure import RankFailure
from harness.launch.tracebacks import thread_stack
from harness.launch.watch import IdleClock, first_difference

_TICK = 0.5
_GRACE = 4.0  # Seconds for the working thread to meet a peer's failure, and unwind by itself.


class Watchdog:
    """Every rank posts its heartbeat. Rank 0 judges them all, and posts the verdict.

    A thread that is stuck in a collective cannot be interrupted, so a verdict ends the process.
    """

    def __init__(self, board: Board, heartbeat: Heartbeat, timeout: float) -> None:
        self._board, self._pulse = board, heartbeat
        self.timeout = timeout
        self._rank = board.rank_info.rank
        self._worker = threading.get_ident()
        self._stderr = os.dup(2)  # The real one, before the rank's output goes to its log.
        self._last = Reading()
        self._final: Reading | None = None
        self._clock = IdleClock(longest_tick=4 * _TICK)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._post()
        self._thread.start()

    def wait_for_all(self) -> None:
        """Called when the work is done. Not a collective, which a straggler's could pair with."""
        self._final = self._pulse.read()
        self._board.add("finished", 1)
        while self._board.add("finished", 0) < self._board.rank_info.size:
            time.sleep(0.02)

    def first_cause(self, error: RankFailure, *, secondary: bool) -> RankFailure:
        """`error` if it is the first of all ranks', and otherwise one line about the first."""
        self.close()
        if self._rank > 0:
            time.sleep(_TICK)  # If all ranks fail alike, rank 0 is the one to say so.
        with suppress(dist.DistError):  # Rank 0, and the store with it, may be gone.
            verdict = self._board.claimed("verdict") if secondary else self._claim(error)
            if verdict and json.loads(verdict)["by"] != self._rank:
                time.sleep(4 * _TICK)  # The first exit may end the job, so the cause goes first.
                return self._echo(verdict)
            if self._rank == 0:
                time.sleep(2 * _TICK)  # Lets the others read it.
        return error

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            os.close(self._stderr)

    def _watch(self) -> None:
        try:
            while not self._closed.wait(_TICK):
                self._post()
                if verdict := self._board.claimed("verdict"):
                    self._exit_unless_closed(str(self._echo(verdict)))
                elif self._rank == 0 and (error := self._judge()):
                    self._claim(error)
                    time.sleep(2 * _TICK)
                    self._exit(str(error))
        except dist.DistError:
            self._exit_unless_closed(f"Rank {self._rank} stopped: it lost contact with rank 0.")

    def _post(self) -> None:
        reading = self._final or self._pulse.read()
        stuck = reading == self._last and not self._final
        self._last = reading
        post = {
            "reading": asdict(reading),
            "finished": reading is self._final,
            "stack": thread_stack(self._worker) if stuck else "",
        }
        self._board.post("heartbeat", json.dumps(post))

    def _judge(self) -> RankFailure | None:
        posts = [json.loads(text) for text in self._board.read_all("heartbeat")]
        readings = [Reading(**post["reading"]) for post in posts]
        readings = [replace(each, recent=tuple(each.recent)) for each in readings]
        finished = {rank for rank, post in enumerate(posts) if post["finished"]}
        stacks = {rank: post["stack"] for rank, post in enumerate(posts)}
        if (index := first_difference(readings, finished)) is not None:
            return failure.disagreement(readings, finished, index, stacks)
        if len(finished) < len(posts) and self._clock.tick(readings) > self.timeout:
            return failure.hang(readings, finished, self.timeout, stacks)
        return None

    def _claim(self, error: RankFailure) -> str:
        cause = {"rank": error.rank, "cause_type": error.cause_type, "exit_code": error.exit_code}
        return self._board.claim("verdict", json.dumps({"by": self._rank, "cause": cause}))

    def _echo(self, text: str) -> RankFailure:
        verdict = json.loads(text)
        kind = verdict["cause"]["cause_type"].rpartition(".")[2]
        message = f"Rank {self._rank} stopped: see the {kind} that rank {verdict['by']} reports."
        return RankFailure(message, **verdict["cause"])

    def _exit_unless_closed(self, message: str) -> None:
        if not self._closed.wait(_GRACE):
            self._exit(message)

    def _exit(self, message: str) -> NoReturn:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            os.write(self._stderr, f"{message}\n".encode(errors="replace"))
        os._exit(1)
