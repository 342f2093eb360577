"""Which GPU a rank takes, when it first touches it, and what NCCL is told."""

import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from harness.collectives import network
from harness.collectives.rank_info import RankInfo
from harness.errors import HarnessError
from harness.launch.gpus import choose_nccl_interface
from harness.launch.ranks import Placement, launch
from tests import stand_in
from tests.jobs import on_ranks
from tests.launch.machines import two_machines
from tests.launch.support import both_backends
from tests.launch.test_several_machines import run_together

UNTOUCHED = [None, None]


def outlook(c, link=None):
    c.allreduce(total := torch.ones(1, device=c.device))
    variables = [os.environ.get(name) for name in ("NCCL_HOSTID", "NCCL_NET")]
    return c.device.index, total.item(), variables, c.notice


def test_auto_gives_each_rank_a_gpu_of_its_own():
    with stand_in.plugged_in():
        found = launch(outlook, Placement(2, "torch", share_gpus=True))
    assert found == [(rank, 2, UNTOUCHED, None) for rank in range(2)]


@both_backends
def test_ranks_that_share_a_gpu_pose_as_hosts_and_say_so(backend):
    two = {"CUDA_VISIBLE_DEVICES": "5,6"}
    found = on_ranks(outlook, 3, backend, "stand-in", two, share_gpus=True)
    assert [each[:3] for each in found] == [
        (rank % 2, 3, [f"harness-rank-{rank}", "Socket"]) for rank in range(3)
    ]
    assert found[0][3].startswith(f"Ranks 0, 2 share a GPU on {socket.gethostname()}, so all")


def as_tasks_of_srun(gpus, share_gpus):
    """The outlooks, or errors, of tasks on one machine that each see one GPU of `gpus`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def task(number, *_):
        step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": port}
        os.environ.update(step, SLURM_PROCID=str(number), CUDA_VISIBLE_DEVICES=gpus[number])
        try:
            return launch(outlook, Placement(2, "torch", "cuda", share_gpus))[0]
        except HarnessError as error:
            return str(error)

    # Each task is a process from the fork server, which spares it the imports.
    with stand_in.plugged_in(), ThreadPoolExecutor() as pool:
        tasks = [pool.submit(launch, partial(task, number), Placement()) for number in range(2)]
        return [each.result()[0] for each in tasks]


def test_tasks_that_each_see_only_their_own_gpu_need_no_setting():
    assert as_tasks_of_srun(["0", "1"], share_gpus=False) == [(0, 2, UNTOUCHED, None)] * 2


def test_tasks_that_have_the_same_gpu_need_share_gpus():
    errors = as_tasks_of_srun(["1", "1"], share_gpus=False)
    assert re.search(r"Ranks 0-1 share a GPU.*resources\.share_gpus: true", " ".join(errors))
    for rank, found in enumerate(as_tasks_of_srun(["1", "1"], share_gpus=True)):
        assert found[:3] == (0, 2, [f"harness-rank-{rank}", "Socket"])


def test_share_gpus_changes_nothing_on_machines_that_have_enough():
    script = """if True:
        import os
        from harness.launch.ranks import Placement, launch

        def variables(c, link):
            return c.notice, {name: os.environ[name] for name in os.environ if "NCCL_" in name}

        print(launch(variables, Placement(2, "torch", "cuda", share_gpus=True)))
    """
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "10.77.0.[1-2]"}
    step |= stand_in.environment(devices=1)
    with two_machines() as machines:
        commands = [each.command(sys.executable, "-c", script) for each in machines]
        ends = run_together(*((commands[n], step | {"SLURM_PROCID": str(n)}) for n in range(2)))
    assert ends == [(0, "[(None, {'NCCL_SOCKET_IFNAME': '=cable'})]\n")] * 2


@pytest.mark.parametrize(
    ("machines", "names", "environment", "conf", "expected"),
    [
        (1, ["ib0"], {"NCCL_SOCKET_IFNAME": "ib"}, "", "=chosen"),
        (2, ["eth0"], {}, "# NCCL_SOCKET_IFNAME=eth1", "=chosen"),
        (2, ["eth0"], {"NCCL_SOCKET_IFNAME": "eth1"}, "", "eth1"),
        (2, ["eth0"], {}, "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=eth1", None),
        (2, ["eth0", "ib0"], {}, "", None),
        (2, ["eth0", "ib0"], {"GLOO_SOCKET_IFNAME": "chosen"}, "", "=chosen"),
    ],
)
def test_nccl_follows_gloo_unless_it_knows_better(
    tmp_path, monkeypatch, machines, names, environment, conf, expected
):
    (file := tmp_path / "nccl.conf").write_text(conf)
    monkeypatch.setattr(os, "environ", environment | {"NCCL_CONF_FILE": str(file)})
    monkeypatch.setattr(
        network, "_interfaces", lambda: [network.Interface(n, "", "") for n in names]
    )
    choose_nccl_interface(RankInfo(cross_size=machines), network.Interface("chosen", "", ""))
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected


def was_touched(c, link):
    """Even without a driver, torch notes a call that would have started CUDA."""
    return torch.cuda._is_in_bad_fork(), torch.get_device_module(
        stand_in.DEVICE_TYPE
    )._is_in_bad_fork()


@both_backends
def test_nothing_touches_a_gpu_before_the_fork(backend):
    modules = ["harness.training.loop", "fastai.optimizer", "harness.determined.training"]
    with stand_in.plugged_in():
        found = launch(was_touched, Placement(2, backend, "cpu"), preload=modules)
    assert found == [(False, False)] * 2


def test_a_touch_before_a_fork_would_be_noticed():
    has_cuda = torch.version.cuda is not None

    def touch_and_fork(c, link):
        torch.ones(1, device=c.device)
        if has_cuda:
            torch._C._cuda_getDeviceCount()
        if (child := os.fork()) == 0:
            os._exit(was_touched(c, link) == (has_cuda, True))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert on_ranks(touch_and_fork, 1, "torch", "stand-in") == [1]
