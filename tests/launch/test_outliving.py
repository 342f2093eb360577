"""A run outlives its output, does not wait in silence for absent ranks, and leaves no litter."""

import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from harness.errors import HarnessError
from harness.launch import store, waiting
from harness.launch.external import ExternalLaunch
from harness.launch.failure import RankFailure, StoppedAtRendezvous
from harness.launch.ranks import Placement, launch
from harness.launch.signals import graceful_stop
from harness.runs import RunFolder
from tests.launch.test_several_machines import run_together
from tests.search.conftest import project  # noqa: F401
from tests.search.experiments import line, run

PRINTS = """
import sys
from harness.launch import streams
streams.STALL_TIMEOUT = 0.1
with streams.lossy_streams():
    for stream in [sys.stdout, sys.stderr] * 20:
        print("x" * 9000, file=stream, flush=True)
        stream.buffer.write(b"bytes")
assert sys.stdout is sys.__stdout__
"""


@pytest.mark.parametrize("fault", ["closed pipe", "unread pipe", "closed terminal", "full disk"])
def test_no_print_fails_or_waits_for_ever(fault):
    ours, theirs = pty.openpty() if "terminal" in fault else os.pipe()
    with open(ours, "rb") as reader, open(theirs, "wb") as writer, open("/dev/full", "wb") as full:
        if "closed" in fault:
            reader.close()
        output = full if fault == "full disk" else writer
        subprocess.run([sys.executable, "-c", PRINTS], stdout=output, stderr=output, check=True)


def test_streams_that_were_closed_from_the_start_can_be_written():
    code = PRINTS.replace(
        "assert sys.stdout is sys.__stdout__", "assert open(os.devnull).fileno() > 2"
    )
    closed = 'exec "$0" -c "import os; $1" <&- >&- 2>&-'
    assert subprocess.run(["sh", "-c", closed, sys.executable, code.lstrip()]).returncode == 0


def test_an_output_that_works_loses_nothing():
    patient = PRINTS.replace("0.1", "100")
    done = subprocess.run([sys.executable, "-c", patient], capture_output=True, check=True)
    assert done.stdout == done.stderr == (b"x" * 9000 + b"\nbytes") * 20


def test_under_nohup_no_process_heeds_a_hang_up():
    def work(c, link):
        link.ask(os.getpid())
        return c.heartbeat.stop_requested

    def hang_up(pid):
        rank = psutil.Process(pid)
        for process in (psutil.Process(), rank, *rank.parents()[:2]):
            process.send_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with graceful_stop() as stop:
            assert launch(work, Placement(device="cpu"), on_event=hang_up) == [False]
    finally:
        signal.signal(signal.SIGHUP, before)
    assert not stop.requested


def meet(shared, rank, size=2, timeout=60):
    return store.RendezvousStore(shared, ExternalLaunch("srun", rank, size, "n1", 29500), timeout)


@pytest.fixture
def first_launch(monkeypatch):
    """Each thread stands for a new process, whose first launch this is."""
    monkeypatch.setattr(store, "_launches", iter(int, None))


@pytest.mark.usefixtures("first_launch")
def test_a_restarted_rank_reads_nothing_of_the_attempt_before():
    shared = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        old, _ = threads.map(meet, [shared] * 2, [0, 1])
        old.post("verdict", "failed")
        with pytest.raises(HarnessError, match="Rank 1 is waiting for rank 0 "):
            meet(shared, 1, timeout=0.1)
        second, first = threads.map(meet, [shared] * 2, [1, 0])
    assert not second.posted("verdict", [0])
    first.post("verdict", "new")
    assert second.read("verdict", [0]) == ["new"]


def test_a_rank_says_once_for_whom_it_waits(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "SILENCE", 0)
    text = "Rank 0 is waiting for ranks 1-3 of the 4 that srun started, at n1 port 29500"
    with pytest.raises(HarnessError, match=text):
        meet(dist.HashStore(), 0, size=4, timeout=0.5)
    assert capsys.readouterr().err == f"{text}. It gives up after 0.5 seconds.\n"
    assert waiting.named([1, 4, 5, 6, 9]) == "ranks 1, 4-6, 9"


@pytest.fixture
def stop_while_waiting(monkeypatch):
    """SIGTERM arrives when a wait is first mentioned."""
    monkeypatch.setattr(waiting, "SILENCE", 0)
    monkeypatch.setattr(waiting, "STOP_GRACE", 0)
    monkeypatch.setattr(store, "named", lambda _: signal.raise_signal(signal.SIGTERM))


def step_of_two():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(port)}


@pytest.mark.usefixtures("stop_while_waiting")
@pytest.mark.parametrize("rank", [0, 1])
def test_a_stop_ends_the_wait_for_an_absent_rank(rank, monkeypatch, tmp_path):
    for name, value in (step_of_two() | {"SLURM_PROCID": str(rank)}).items():
        monkeypatch.setenv(name, value)
    assert run(line(), tmp_path / "run").state == "interrupted"
    if rank == 0:
        record = RunFolder(tmp_path / "run").record()
        assert (record["state"], record["error"]) == ("interrupted", None)


def test_a_stop_ends_ranks_that_are_still_starting(monkeypatch):
    class NeverLoads:
        def __reduce__(self):
            return eval, ("__import__('time').sleep(600)",)

    monkeypatch.setattr("harness.launch.supervisor.STOP_GRACE", 0.2)
    with graceful_stop(), pytest.raises(StoppedAtRendezvous):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        launch(NeverLoads(), Placement(device="cpu"))


@pytest.mark.parametrize(
    ("task", "on_terminal", "rank"),
    [("shell", True, "None"), ("command", True, "0"), ("command", False, "0")],
    ids=["typed in the shell", "srun --pty harness run", "a further srun from the shell"],
)
def test_the_shell_of_srun_pty_is_no_rank(task, on_terminal, rank):
    asks = "from harness.launch.external import external_rank; print(external_rank())"
    variables = step_of_two() | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4", "PMI_SIZE": "2"}
    ours, theirs = pty.openpty()
    with (
        open(ours),
        open(theirs) as terminal,
        subprocess.Popen(["sh"], stdin=subprocess.PIPE) as shell,
    ):
        pid = shell.pid if task == "shell" else "$$"
        printed = subprocess.check_output(
            ["sh", "-c", f'SLURM_TASK_PID={pid} exec "$@"', "sh", sys.executable, "-c", asks],
            stdin=terminal if on_terminal else subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,
            text=True,
        )
    assert printed == f"{rank}\n"


def test_a_failed_launch_leaves_no_folder_of_multiprocessings(tmp_path):
    def work(c, link):
        from torch.utils.data import DataLoader

        batches = iter(DataLoader(range(99), num_workers=1))
        next(batches)
        raise ValueError([each.name[:5] for each in tmp_path.glob("pymp-*")])

    with pytest.raises(RankFailure, match=r"\['pymp-'\]"):
        launch(work, Placement(device="cpu"), env={"TMPDIR": str(tmp_path)})
    assert not list(tmp_path.glob("pymp-*"))


FAILS_AND_CANNOT_EXIT = """
import atexit, sys, time
from torch.utils.data import DataLoader
from harness.launch import watchdog
from harness.launch.placement import Placement
from harness.launch.this_process import as_rank

watchdog._EXIT_TIMEOUT = 2
with as_rank(Placement(backend="torch", device="cpu")) as c:
    next(batches := iter(DataLoader(range(99), num_workers=1)))
    c.barrier()
    if c.rank == 1:
        atexit.register(time.sleep, 600)  # As a back end that waits for a lost peer.
        raise KeyError
    c.barrier()
"""


def test_a_failed_rank_of_srun_ends_though_its_exit_is_stuck_and_leaves_no_folder(tmp_path):
    variables = step_of_two() | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", FAILS_AND_CANNOT_EXIT]
    ends = run_together(*((command, variables | {"SLURM_PROCID": rank}) for rank in "01"))
    assert [code for code, _ in ends] == [1, 1]
    assert ends[1][1].endswith("KeyError\n")
    assert not list(tmp_path.glob("pymp-*"))
