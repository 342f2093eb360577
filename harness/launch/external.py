"""Recognises a process that horovodrun, torchrun or srun started as one of several.

A rank that has waited 20 seconds for others says which. It gives up after `distributed.timeout`, or
without `min_slots` after ten minutes, if that is longer. After a fault, a rank that is stuck is
ended in five seconds, and one whose exit handlers are stuck in 15.
"""

import functools
import os
import re
from contextlib import suppress
from dataclasses import dataclass

import psutil

from harness.errors import UsageError


@dataclass(frozen=True)
class ExternalLaunch:
    """This process's place among the ranks that another launcher has started."""

    launcher: str
    rank: int
    size: int
    host: str
    port: int
    """With `host`: the launcher's own store, or where rank 0 is to serve one."""


def external_rank() -> int | None:
    """This process's rank, if another launcher has started the ranks."""
    launch = external_launch()
    return launch.rank if launch else None


def external_launch() -> ExternalLaunch | None:
    """A launcher that started one process alone does not count: that one may launch ranks."""
    # Innermost first, as in `srun torchrun ...`.
    if "RANK" in os.environ and _number("WORLD_SIZE") > 1:
        return _read("torchrun", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if "HOROVOD_RANK" in os.environ and _number("HOROVOD_SIZE") > 1:
        server = "HOROVOD_GLOO_RENDEZVOUS"
        return _read(
            "horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", f"{server}_ADDR", f"{server}_PORT"
        )
    copies = _number("OMPI_COMM_WORLD_SIZE")
    if copies <= 1 and "SLURM_PTY_PORT" in os.environ and _is_run_from_a_tasks_shell():
        copies = _number("MPI_LOCALNRANKS")  # MPICH's own: PMI_SIZE may be the step's.
    elif copies <= 1 and (step := _slurm_step()):
        return step
    else:
        copies = max(copies, _number("PMI_SIZE"))
    if copies > 1:
        raise UsageError(
            f"MPI started {copies} processes, and each would train a copy of its own. "
            "Start them with `horovodrun --gloo`, torchrun or srun, or run the command by itself."
        )
    return None


def _read(launcher: str, rank: str, size: str, host: str, port: str) -> ExternalLaunch:
    if missing := [name for name in (host, port) if not os.environ.get(name)]:
        raise UsageError(
            f"{rank} and {size} say that this process is one of {_number(size)} ranks, but without "
            f"{' and '.join(missing)} it cannot find the others. Start it with {launcher}, or "
            f"unset {rank}."
        )
    return ExternalLaunch(launcher, _number(rank), _number(size), os.environ[host], _number(port))


@functools.cache  # The answer must not change when the terminal closes.
def _is_run_from_a_tasks_shell() -> bool:
    """After `srun --ntasks 4 --pty bash`, a command has the variables of task 0, but runs alone.

    The tasks of a further srun inherit SLURM_PTY_PORT from that shell, but have no terminal.
    """
    if not (os.isatty(0) or psutil.Process().terminal()):
        return False
    with suppress(psutil.Error):  # All tasks of `srun --pty harness run ...` do run the command.
        arguments = psutil.Process(_number("SLURM_TASK_PID")).cmdline()[1:]
        return all(each.startswith("-") for each in arguments)
    return True


def _slurm_step() -> ExternalLaunch | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too. Only srun's tasks have the step's.
    tasks = _number("SLURM_STEP_NUM_TASKS")
    if tasks <= 1:
        return None
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if _number("SLURM_STEP_NUM_NODES") == 1:
        host = "127.0.0.1"
    elif not (host := os.environ.get("MASTER_ADDR") or first_node(nodes or "")):
        raise UsageError("srun gave no SLURM_STEP_NODELIST. Set MASTER_ADDR to task 0's machine.")
    # Different for the steps that may share a node, and below the ports that Linux hands out.
    port = 20000 + (_number("SLURM_JOB_ID") * 31 + _number("SLURM_STEP_ID")) % 12000
    port = _number("MASTER_PORT") or port
    return ExternalLaunch("srun", _number("SLURM_PROCID"), tasks, host, port)


def first_node(nodes: str) -> str:
    """The first name in a list of Slurm's, such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def _number(name: str) -> int:
    text = os.environ.get(name) or "0"
    if not text.isdecimal():
        raise UsageError(f"The environment variable {name} should be a number, but is {text!r}.")
    return int(text)
