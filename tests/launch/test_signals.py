"""Signals stop a run in good order, and nothing outlives the command."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.launch.ranks import Placement, launch
from harness.launch.signals import graceful_stop
from tests.launch.support import survivors

TWO = Placement(2, "torch", "cpu")


def until_stopped():
    def work(c, link):
        if c.rank == 0:
            link.send(os.getpid())
        while not any(c.allgather_object(c.heartbeat.stop_requested)):
            time.sleep(0.01)
        return "stopped"

    return work


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_launcher_asks_the_ranks_to_stop(number):
    before = signal.getsignal(number)
    with graceful_stop() as stop:
        results = launch(until_stopped(), TWO, on_event=lambda _: signal.raise_signal(number))
    assert (results, stop.requested) == (["stopped"] * 2, True)
    assert signal.getsignal(number) == before


def test_a_scheduler_may_signal_every_process():
    def signal_all(pid):
        rank = psutil.Process(pid)
        for process in (rank, *rank.parents()[:2]):  # With its monitor and the fork server.
            process.terminate()

    assert launch(until_stopped(), TWO, on_event=signal_all) == ["stopped"] * 2


def test_loader_workers_outlast_a_schedulers_signal_but_not_their_rank(tmp_path):
    def work(c, link):
        import multiprocessing.util

        from torch.utils.data import DataLoader

        c.unfinished = batches = iter(DataLoader(range(99), num_workers=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        link.ask(worker.pid)
        # Runs once multiprocessing has terminated its children, and waited for them.
        multiprocessing.util.Finalize(
            None, lambda: (tmp_path / "code").write_text(str(worker.exitcode)), exitpriority=-1
        )
        return [int(next(batches)) for _ in range(9)]

    def terminate(pid):
        os.kill(pid, signal.SIGTERM)

    assert launch(work, Placement(device="cpu"), on_event=terminate) == [list(range(1, 10))]
    assert (tmp_path / "code").read_text() == "0"


def test_a_second_ctrl_c_kills_the_launches_of_other_threads():
    def deaf(c, link):
        link.send(os.getpid())
        time.sleep(600)

    pids = []
    with graceful_stop(), ThreadPoolExecutor(1) as pool:
        running = pool.submit(launch, deaf, TWO, on_event=pids.append)
        while len(pids) < 2 and not running.done():
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert isinstance(running.exception(), KeyboardInterrupt)
    assert not survivors(pids, patience=0)


# With no `if __name__ == "__main__"`, which ranks must not need.
SCRIPT = """
import time
from harness.launch.ranks import Placement, launch

def work(c, link):
    from torch.utils.data import DataLoader
    batches = iter(DataLoader(range(9), num_workers=1))
    next(batches)
    c.barrier()
    print("training")
    time.sleep(600)

launch(work, Placement(2, "horovod", "cpu"))
"""


def test_killing_the_launcher_leaves_no_process_behind(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline() == b"training\n"
            family = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
        finally:
            run.kill()
    assert len(family) == 7  # The fork server, and for each rank: a monitor, itself and a worker.
    assert not survivors(family)
