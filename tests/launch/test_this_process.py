"""A script is a rank itself: alone, or beside a process group that it has made."""

import os
import signal
import sys

import pytest
import torch

from harness.launch.placement import Placement
from harness.launch.this_process import as_rank, heeding_signals
from tests.launch.machines import two_machines
from tests.launch.test_several_machines import run_together

pytestmark = pytest.mark.long

OWN_GROUP = """
import signal, sys, time, torch, torch.distributed as dist
from harness import pytorch
from harness.job import Interrupted
from harness.launch.placement import Placement
from harness.launch.this_process import as_rank, heeding_signals

rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
"""

FAILS = """
try:
    with as_rank(Placement(backend="torch", device="cpu")) as c, heeding_signals(c):
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)
        print(c.cross_size, c.allgather_object(c.heartbeat.stop_requested))
        raise Interrupted
except Interrupted:
    pass
dist.all_reduce(total := torch.ones(1))
print(total.item(), flush=True)
try:
    with as_rank(Placement(backend="torch", device="cpu")) as c:
        if rank == 1:
            raise KeyError("a file name that is not text: \\udcff")
        c.barrier()
except KeyError:
    sys.exit("its own exception")
"""

HANGS = """
with pytorch.init(exp_conf={"distributed": {"timeout": 2}}) as context:
    time.sleep(600 * rank)
    context.distributed.allgather(rank)
"""


def test_a_script_alone_keeps_its_settings_and_its_exceptions():
    before = dict(os.environ), torch.get_num_threads(), signal.getsignal(signal.SIGUSR1)
    with pytest.raises(KeyError), as_rank(Placement(device="cpu", threads=7)) as collectives:
        assert signal.getsignal(signal.SIGUSR1) == before[2]
        with heeding_signals(collectives):
            signal.raise_signal(signal.SIGUSR1)
            raise KeyError
    assert (collectives.size, collectives.heartbeat.stop_requested) == (1, True)
    assert (dict(os.environ), torch.get_num_threads(), signal.getsignal(signal.SIGUSR1)) == before


def run_script(machines, folder, body):
    command = [sys.executable, "-c", OWN_GROUP + body, folder]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    return run_together(*((each.command(*command, n), env) for n, each in enumerate(machines)))


def test_a_scripts_group_goes_on_working_and_a_failure_reaches_the_other_machine(tmp_path):
    with two_machines() as machines:
        first, second = run_script(machines, tmp_path, FAILS)
    assert second == (1, "2 [False, True]\n2.0\nits own exception\n")
    assert first[0] == 1
    assert first[1].endswith("Rank 0 stopped: see the KeyError that rank 1 reports.\n")


def test_a_determined_script_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with two_machines() as machines:
        first, second = run_script([machines[0]] * 2, tmp_path, HANGS)
    assert first[0] == 1
    assert "waits for rank 1 in allgather" in first[1]
    assert second == (1, "Rank 1 stopped: see the Hang that rank 0 reports.\n")
