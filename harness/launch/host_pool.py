"""Under `resources.min_slots`: which of `distributed.hosts` each launch of a trial uses.

A stop signal to a rank on another machine makes that host count as lost, so it is taken back if it
still takes logins. One that leaves too few slots stops the run. A rank that fails on a host that
still answers is an ordinary fault. A host on which the trial cannot start stays out.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from harness.collectives.network import is_this_machine
from harness.formatting import count
from harness.launch.failure import HostLost, RankFailure
from harness.launch.placement import Placement


class HostPool:
    """Leaves out the hosts that are lost, and takes them back once they answer again.

    Its `after_` methods return what to tell the user if the trial is to go on, and else None.
    """

    def __init__(self, placement: Placement, answers: Callable[[str], bool]) -> None:
        """`answers` says whether ranks can start on a host, and may block for `host_timeout`."""
        self._whole, self._answers = placement, answers
        self._is_elastic = bool(placement.hosts and placement.min_ranks)
        self._launched = placement
        self._absent: set[str] = set()
        self._faulty: set[str] = set()  # They answer, but the trial cannot start on them.
        self._last_trained_on: set[str] = set()
        self._is_training = self._has_stopped_launch = False
        self._checkpoint: str | None = None
        self._losses_since_checkpoint = 0
        self._closed = threading.Event()
        if self._is_elastic:
            threading.Thread(target=self._watch_absent, name="host pool", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def next_launch(self) -> Placement:
        if not self._has_enough():  # `max_restarts` gives all hosts another try.
            self._absent.clear()
            self._faulty.clear()
        self._launched = self._available()
        self._is_training = self._has_stopped_launch = False
        return self._launched

    def note_training(self) -> None:
        self._is_training, self._last_trained_on = True, self._in_use()

    def can_grow(self) -> bool:
        """Whether the launch should stop at a checkpoint, to make way for one with more ranks."""
        if self._is_training and self._available().ranks > self._launched.ranks:
            self._has_stopped_launch = True
        return self._has_stopped_launch

    def after_interruption(self, signalled: Iterable[int], batches: int) -> str | None:
        """`signalled` are the ranks that were asked to stop, though the command was not."""
        if not self._is_elastic:
            return None
        if self._has_stopped_launch:
            back = _names(self._available().slots_by_host().keys() - self._in_use())
            return f"Stopped at batch {batches:,} to take back {back}."
        leaving = {self._launched.host_by_rank()[rank] for rank in signalled}
        if not leaving or any(map(is_this_machine, leaving)):
            return None
        self._absent |= leaving
        if not self._has_enough():
            return None
        return f"A signal stopped the ranks at batch {batches:,}. {self._going_on(leaving)}"

    def after_failure(self, failure: RankFailure, checkpoint: str | None) -> str | None:
        """Raises if hosts were lost and the trial cannot go on. `checkpoint` is its latest."""
        if not self._is_elastic:
            return None
        host = self._launched.host_by_rank()[failure.rank]
        lost = {host} if isinstance(failure, HostLost) and not is_this_machine(host) else set()
        # A machine that goes down may first show as a killed rank, or a broken connection.
        lost |= self._silent(self._in_use() - lost)
        if lost:
            self._absent |= lost
            self._check_can_go_on(failure, lost, checkpoint)
        elif self._last_trained_on and not self._is_training:
            lost = self._blame_new_hosts(failed=host)
        return f"{failure}\n{self._going_on(lost)}" if lost and self._has_enough() else None

    def _blame_new_hosts(self, failed: str) -> set[str]:
        """The hosts to leave out when a launch cannot start, though an earlier one has trained."""
        new = self._in_use() - self._last_trained_on
        if not new:  # It fails without those that were blamed, too.
            self._faulty.clear()
        blamed = {failed} if failed in new else new
        self._faulty |= blamed
        return blamed

    def _check_can_go_on(
        self, failure: RankFailure, lost: set[str], checkpoint: str | None
    ) -> None:
        if checkpoint != self._checkpoint:
            self._checkpoint, self._losses_since_checkpoint = checkpoint, 0
        self._losses_since_checkpoint += 1
        if not self._has_enough():
            others = self._absent - lost
            self._absent -= others - self._silent(others)
        if not self._has_enough():
            reason = (
                f"Without {_names(self._absent | self._faulty)} there is room for "
                f"{count(self._available().ranks, 'rank')}, and resources.min_slots is "
                f"{self._whole.min_ranks}. Bring hosts back or lower it, and resume the run."
            )
        elif self._losses_since_checkpoint > len(self._whole.hosts):
            reason = (
                f"Hosts were lost {self._losses_since_checkpoint} times with no checkpoint "
                "between. If the trial is not what brings them down, set a shorter "
                "min_checkpoint_period or a greater max_restarts, and resume the run."
            )
        else:
            return
        raise HostLost(f"{failure}\n{reason}", failure.rank) from None

    def _watch_absent(self) -> None:
        """A host must answer twice: ranks that were cut off there take a while to find out."""
        answered: set[str] = set()
        while not self._closed.wait(self._whole.host_timeout):
            absent = set(self._absent)
            answering = absent - self._silent(absent)
            self._absent.difference_update(answering & answered)
            answered = answering - answered

    def _silent(self, hosts: set[str]) -> set[str]:
        asked = {host: _in_background(self._answers, host) for host in hosts}
        return {host for host, answer in asked.items() if not answer.result()}

    def _in_use(self) -> set[str]:
        return set(self._launched.slots_by_host())

    def _available(self) -> Placement:
        return self._whole.without(self._absent | self._faulty)

    def _has_enough(self) -> bool:
        return self._available().ranks >= (self._whole.min_ranks or 1)

    def _going_on(self, without: set[str]) -> str:
        return f"Going on without {_names(without)}, on {count(self._available().ranks, 'rank')}."


def _in_background(ask: Callable[[str], bool], host: str) -> Future[bool]:
    """An executor's threads would keep the command from exiting while a dead host is asked."""
    answer: Future[bool] = Future()

    def run() -> None:
        try:
            answer.set_result(ask(host))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer


def _names(hosts: Iterable[str]) -> str:
    return ", ".join(sorted(hosts))
