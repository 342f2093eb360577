"""What a rank is given, and what comes back from it."""

import atexit
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from harness.errors import UsageError
from harness.launch.output import RankOutput
from harness.launch.placement import usable_cores
from harness.launch.ranks import Placement, launch
from tests.launch.support import both_backends, survivors

TWO = Placement(2, "torch", "cpu")


def test_a_lone_rank_has_a_process_of_its_own():
    [(name, pid)] = launch(lambda c, _: (c.name, os.getpid()), Placement())
    assert name == "single"
    assert pid != os.getpid()


def test_events_arrive_in_order_and_questions_are_answered():
    events = []

    def work(c, link):
        link.send((c.rank, "first"))
        return link.ask((c.rank, "x" * 1_000_000))

    def on_event(event):
        events.append(event)
        return event[1] + str(event[0])

    assert launch(work, TWO, on_event=on_event) == ["x" * 1_000_000 + rank for rank in "01"]
    assert [len(text) for rank, text in events if rank == 1] == [5, 1_000_000]


def test_each_launch_gets_the_callers_present_surroundings(tmp_path, monkeypatch):
    def work(c, _):
        import late_module

        return late_module.VALUE, os.getenv("GONE"), os.getenv("EXTRA"), os.getcwd()

    monkeypatch.setenv("GONE", "still here")
    (tmp_path / "late_module.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert launch(work, Placement()) == [(1, "still here", None, os.getcwd())]

    monkeypatch.delenv("GONE")
    (tmp_path / "late_module.py").write_text("VALUE = 200")
    results = launch(work, Placement(), env={"EXTRA": "yes"}, cwd=tmp_path)
    assert results == [(200, None, "yes", str(tmp_path))]


def test_ranks_are_forked_from_one_server_that_has_no_threads():
    def work(c, _):
        server = psutil.Process().parent().parent()
        return server.pid, server.num_threads(), {"torch._dynamo", "wave"} <= set(sys.modules)

    [first] = launch(work, Placement(), preload=["wave", "no_such_module"])
    assert first[1:] == (1, True)
    assert launch(work, Placement()) == [first]


def test_preloaded_modules_see_no_gpu_but_ranks_do(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text("import os; SEEN = os.environ['CUDA_VISIBLE_DEVICES']")
    monkeypatch.syspath_prepend(tmp_path)

    def work(c, _):
        return sys.modules["probe"].SEEN, os.environ["CUDA_VISIBLE_DEVICES"]

    env = {"CUDA_VISIBLE_DEVICES": "3", "PYTHON_NEW_SERVER": "which has the new path"}
    assert launch(work, Placement(device="cpu"), env=env, preload=["probe"]) == [("", "3")]


def test_ps_shows_what_each_process_is_and_its_environment_stays_whole():
    def work(c, _):
        from torch.utils.data import DataLoader

        batches = iter(DataLoader(range(9), num_workers=1))
        next(batches)
        rank = psutil.Process()
        family = [*rank.children(), rank, *rank.parents()[:2]]
        titles = [" ".join(each.cmdline()).strip() for each in family]
        return titles, Path("/proc/self/environ").read_bytes(), "SPT_NOENV" in os.environ

    titles, environment, has_leaked = launch(work, TWO)[1]
    assert titles == [
        "harness: child of rank 1 of 2",
        "harness: rank 1 of 2",
        "harness: monitor of rank 1",
        "harness: fork server",
    ]
    assert all(b"=" in entry for entry in environment[:-1].split(b"\0"))
    assert not has_leaked


def test_a_character_that_is_written_in_two_parts_is_shown_whole(capsys):
    output = RankOutput(0, None)
    for byte in "né\n損".encode():
        output.write(bytes([byte]))
    assert capsys.readouterr().out == "né\n"
    output.close()
    assert capsys.readouterr().out == "損\n"


def test_cpu_threads_are_shared_out(monkeypatch):
    def work(c, _):
        import torch

        torch.ones(500, 500).mm(torch.ones(500, 500))  # Would hang after an unsafe fork.
        return torch.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert launch(work, TWO) == [max(1, usable_cores() // 2)] * 2
    assert launch(work, Placement(threads=2)) == [2]


@both_backends
def test_the_back_ends_threads_do_not_preempt_training(backend):
    def work(c, _):
        others = {thread.id for thread in psutil.Process().threads()} - {os.getpid()}
        return os.sched_getscheduler(0), {os.sched_getscheduler(thread) for thread in others}

    assert launch(work, Placement(2, backend, "cpu")) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2


def test_every_ranks_output_is_kept_and_rank_zeros_is_shown(tmp_path, capsys):
    def work(c, _):
        print(f"python {c.rank}")
        os.write(2, f"native {c.rank}\n".encode())
        atexit.register(print, f"at exit {c.rank}", end="")

    (tmp_path / "rank-1.log").write_text("earlier attempt\n")
    launch(work, TWO, log_dir=tmp_path)
    assert capsys.readouterr().out == "python 0\nnative 0\nat exit 0\n"
    assert (tmp_path / "rank-0.log").read_text() == "python 0\nnative 0\nat exit 0"
    assert (tmp_path / "rank-1.log").read_text() == "earlier attempt\npython 1\nnative 1\nat exit 1"


def test_ranks_can_have_children_and_leave_none_behind():
    def work(c, _):
        from torch.utils.data import DataLoader

        loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
        total = sum(int(batch) for batch in loader)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        return total, [os.getpid(), *(child.pid for child in psutil.Process().children())]

    [(total, pids)] = launch(work, Placement())
    assert (total, len(pids)) == (6, 3)
    assert not survivors(pids, patience=0)


def test_launches_can_run_side_by_side():
    both_running = threading.Barrier(2, timeout=120)

    def total(term):
        def work(c, link):
            link.ask(c.rank)
            return sum(c.allgather_object(term))

        placement = Placement(2, "horovod", "cpu")
        return launch(work, placement, on_event=lambda rank: rank or both_running.wait())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total, [1, 10])) == [[2, 2], [20, 20]]


@both_backends
def test_a_run_on_one_machine_listens_on_loopback_only(backend):
    def work(c, _):
        c.barrier()
        rank = psutil.Process()
        return [
            connection.laddr.ip
            for process in (rank, *rank.parents()[:3])  # Monitor, fork server, launcher.
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]

    first, second = launch(work, Placement(2, backend, share_gpus=True))
    assert first, "rank 0 serves the rendezvous"
    assert all(ip_address(address).is_loopback for address in first + second)


def test_work_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to its ranks.*lock"):
        launch(lambda c, _: lock, Placement())


def test_the_launcher_needs_no_torch():
    code = "import sys, harness.launch.ranks; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
