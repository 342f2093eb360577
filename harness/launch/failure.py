"""Why a launch failed, in words that name the rank and the batch."""

import signal
from collections.abc import Mapping, Sequence
from textwrap import indent

from harness.collectives.heartbeat import Reading
from harness.errors import HarnessError
from harness.launch.messages import Exited, Raised
from harness.launch.tracebacks import dumped_stack, qualified_name


class RankFailure(HarnessError):
    """A launch ended early. The message is the first cause."""

    def __init__(
        self, message: str, rank: int = 0, cause_type: str | None = None, exit_code: int = 1
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.cause_type = cause_type or qualified_name(type(self))
        """The qualified name of the exception's class, such as `builtins.ValueError`."""
        self.exit_code = exit_code


class RankDied(RankFailure):
    """A rank was killed, crashed, or exited with no exception."""


class Disagreement(RankFailure):
    """The ranks did not call the same collective operations in the same order."""


class Hang(RankFailure):
    """No rank made progress for `distributed.timeout` seconds."""


def raised(rank: int, size: int, error: Raised) -> RankFailure:
    reading = error.reading
    who = f"Rank {rank}" if size > 1 else "The trial"
    if error.secondary:
        message = f"{who} lost contact with another rank {_place(reading)}. {error.text}"
    elif error.explained:
        message = error.text
    else:
        message = f"{who} failed {_place(reading)}:\n{error.text}"
    return RankFailure(message, rank, error.cause_type, error.exit_code)


def died(rank: int, exited: Exited, last_output: str) -> RankFailure:
    place = _place(exited.report.reading)
    if exited.out_of_memory:
        lines = [
            f"Rank {rank} ran out of memory {place}, and the kernel killed it. "
            "Use a smaller batch, fewer loader workers or fewer ranks per machine."
        ]
    elif exited.code < 0:
        lines = [f"Rank {rank} was killed by {_signal_name(-exited.code)} {place}."]
    else:
        lines = [f"Rank {rank} exited with code {exited.code} {place}, before it had finished."]
    if stack := dumped_stack(exited.report.stack):
        lines += ["Its stack (most recent call last):", stack]
    if last_output and exited.code != -signal.SIGKILL:
        lines += ["Its last output:", indent(last_output, "  ")]
    return RankDied("\n".join(lines), rank)


def lost(rank: int, reading: Reading, starter_output: str) -> RankFailure:
    """Not even the rank's keeper was left to say how it ended."""
    message = f"The launcher lost contact with rank {rank} {_place(reading)}."
    last_lines = starter_output.strip().splitlines()[-20:]
    return RankDied("\n  ".join([message, *last_lines]), rank)


def disagreement(
    readings: Sequence[Reading], finished: set[int], index: int, stacks: Mapping[int, str]
) -> RankFailure:
    """The ranks differ in their collective operation number `index`."""
    calls = {}
    for rank, reading in enumerate(readings):
        if operation := reading.operation(index):
            calls[rank] = f"called {operation}"
        elif reading.issued > index:
            calls[rank] = "has gone past it"
        else:
            calls[rank] = "has finished" if rank in finished else "has not reached it"
    tally = list(calls.values())
    odd_one = min(
        reversed(calls), key=lambda rank: (rank not in finished, tally.count(calls[rank]))
    )
    return Disagreement(
        f"The ranks disagree about collective operation {index + 1:,}. Every rank must make the "
        "same backward, step and collective calls, in the same order.\n"
        + _each_rank(readings, calls, stacks),
        odd_one,
    )


def hang(
    readings: Sequence[Reading], finished: set[int], seconds: float, stacks: Mapping[int, str]
) -> RankFailure:
    running = [rank for rank in range(len(readings)) if rank not in finished]
    last = min(running, key=lambda rank: readings[rank].issued)
    states = dict.fromkeys(finished, "has finished")
    for rank in running:
        if operation := readings[rank].operation(readings[last].issued):
            states[rank] = f"waits for rank {last} in {operation}"
        else:
            states[rank] = "is stuck"
    return Hang(
        f"No rank has made progress for {seconds:g} seconds. If the trial is only slow, raise "
        "distributed.timeout.\n" + _each_rank(readings, states, stacks),
        last,
    )


def _each_rank(
    readings: Sequence[Reading], states: Mapping[int, str], stacks: Mapping[int, str]
) -> str:
    """A paragraph per rank, or per group of ranks that are in the very same state."""
    groups: dict[tuple[str, str], list[str]] = {}
    for rank, reading in enumerate(readings):
        key = (f"{_place(reading)}: {states[rank]}", stacks.get(rank, ""))
        groups.setdefault(key, []).append(str(rank))
    return "\n".join(
        f"Rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}, {state}\n{stack}".rstrip()
        for (state, stack), ranks in groups.items()
    )


def _place(reading: Reading) -> str:
    if not reading.marks:
        return "before its first batch"
    return f"at batch {reading.batch} ({reading.activity})"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
