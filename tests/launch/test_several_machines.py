"""Ranks that other launchers start form one job, on one machine or two."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Interface
from pathlib import Path

import psutil
import pytest

from harness.errors import UsageError
from harness.launch.external import external_launch, external_rank, first_node
from harness.launch.hosts import common_address
from harness.launch.ranks import Placement, launch
from tests.launch.machines import ssh_server, two_machines
from tests.launch.support import survivors

pytestmark = pytest.mark.long

JOB = Path(__file__).with_name("job.py")
TCP_TABLES = ("tcp", "tcp6")


@pytest.fixture(scope="module")
def machines():
    with two_machines() as pair:
        yield pair


def run_together(*commands):
    """Runs (command, environment) pairs at once. Returns each one's exit code and output."""
    with ExitStack() as stack:
        runs = []
        for command, env in commands:
            run = subprocess.Popen(
                command,
                env={**os.environ, **env, "TORCH_CPP_LOG_LEVEL": "ERROR"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(run)
            stack.callback(run.send_signal, signal.SIGTERM)
            runs.append(run)
        outputs = [run.communicate()[0] for run in runs]
        return [(run.returncode, output) for run, output in zip(runs, outputs, strict=True)]


def srun(machines, *arguments):
    """Two tasks, on the given machines, with the variables that Slurm's manual gives for a step."""
    step = {
        "SLURM_JOB_ID": "41",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": str(len(set(machines))),
        "SLURM_STEP_NODELIST": "10.77.0.[1-2]",
    }
    return run_together(
        *(
            (machine.command(sys.executable, JOB, *arguments), {**step, "SLURM_PROCID": str(task)})
            for task, machine in enumerate(machines)
        )
    )


def assert_one_job(folder, backend, machines):
    assert json.loads((folder / f"meet:{backend}.json").read_text()) == [
        {
            "backend": backend,
            "ranks": [0, 1],
            "machines": machines,
            "local_rank": rank if machines == 1 else 0,
            "answer": 21,
            "env": "it's $HOME",
        }
        for rank in range(2)
    ]
    for rank in range(2):
        assert f"output of rank {rank}" in (folder / f"rank-{rank}.log").read_text()


def test_tasks_of_srun_form_one_job_and_report_a_failure_once(machines, tmp_path):
    first, second = srun(machines, tmp_path, "meet:torch", "meet:horovod", "stop:torch", "crash")
    assert (first[0], second[0]) == (1, 1)
    assert first[1] == "output of rank 0\n" * 2 + (
        "Rank 0 stopped: see the ValueError that rank 1 reports.\n"
    )
    assert second[1].startswith("Rank 1 failed at batch 7 (forward):\nTraceback")
    assert second[1].endswith("ValueError: bad label\n")
    assert_one_job(tmp_path, "torch", machines=2)
    assert_one_job(tmp_path, "horovod", machines=2)
    assert json.loads((tmp_path / "stop:torch.json").read_text()) == [False, True]


def test_horovod_under_torchrun_is_one_job_and_a_hang_in_it_ends(machines, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", "--master-port=29500"]
    command = machines[0].command(*torchrun, *address, JOB, tmp_path, "meet:horovod", "hang")
    [(code, output)] = run_together((command, {}))
    assert code != 0
    assert "Rank 0, at batch 7 (forward): waits for rank 1 in barrier" in output
    assert "time.sleep(600)" in output
    assert_one_job(tmp_path, "horovod", machines=1)


def test_ranks_of_horovodrun_form_one_job(machines, tmp_path):
    horovodrun = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--disable-cache"]
    job = [sys.executable, JOB, tmp_path, "meet:horovod", "meet:torch"]
    [(code, output)] = run_together((machines[0].command(*horovodrun, "-np", "2", *job), {}))
    assert code == 0, output
    assert_one_job(tmp_path, "horovod", machines=1)
    assert_one_job(tmp_path, "torch", machines=1)


def test_hosts_are_reached_over_ssh(machines, tmp_path):
    first, second = machines
    hosts = ["--hosts", f"{first.address}:1", f"{second.address}:1"]
    command = first.command(sys.executable, JOB, tmp_path / "a run", "meet:horovod", *hosts)
    with ssh_server(second, tmp_path) as env:
        assert run_together((command, env)) == [(0, "output of rank 0\n")]
    assert_one_job(tmp_path / "a run", "horovod", machines=2)


@contextmanager
def waiting_on_hosts(machines, folder):
    """Yields a launcher that has no Horovod, and its ranks: the first remote, the second local."""
    first, second = machines
    options = ["--no-horovod", "--hosts", f"{second.address}:1", f"{first.address}:1"]
    command = first.command(sys.executable, JOB, folder, "wait", *options)
    variables = {"TOKEN": "a-secret", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        ssh_server(second, folder) as env,
        subprocess.Popen(command, env=env | variables, **output) as launcher,
    ):
        try:
            assert (line := launcher.stdout.readline()) == "output of rank 0\n", line
            found, pids = json.loads(launcher.stdout.readline())
            assert [(each["backend"], each["machines"]) for each in found] == [("torch", 2)] * 2
            yield launcher, [psutil.Process(pid) for pid in pids]
        finally:
            launcher.kill()


def test_hosts_need_no_horovod_and_no_port_and_end_with_the_launcher(machines, tmp_path):
    with waiting_on_hosts(machines, tmp_path) as (launcher, ranks):
        ssh, _ = sorted(psutil.Process(launcher.pid).children(), key=lambda x: x.name() != "ssh")
        assert "a-secret" not in " ".join(ssh.cmdline())
        ours = [psutil.Process(launcher.pid), *(rank.parent() for rank in ranks)]
        for process in ours:  # /proc/PID/net shows the sockets of that process's machine.
            tables = "".join(Path(f"/proc/{process.pid}/net/{t}").read_text() for t in TCP_TABLES)
            inodes = {f"socket:[{line.split()[9]}]" for line in tables.splitlines()}
            assert len(inodes) > 2
            assert inodes.isdisjoint(map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir()))
        launcher.kill()
        assert not survivors([process.pid for process in (ssh, *ours, *ranks)])


def test_a_lost_host_is_named_and_ends_all_ranks(machines, tmp_path):
    with waiting_on_hosts(machines, tmp_path) as (launcher, ranks):
        next(each for each in ranks[0].parents() if each.name().startswith("sshd")).kill()
        output = launcher.communicate()[0]
    assert output.startswith(f"The launcher lost contact with rank 0 on {machines[1].address} ")
    assert launcher.returncode == 1
    assert not survivors([rank.pid for rank in ranks])


@pytest.mark.parametrize(
    ("machines", "expected"),
    [
        (["10.0.0.1/24 10.1.0.1/24", "10.1.0.2/24 10.0.0.2/24"], "10.0.0.1"),
        (["10.8.0.1/24 172.17.0.1/16 10.1.0.1/24", "172.17.0.1/16 10.1.0.2/24"], "10.1.0.1"),
        (["10.0.0.1/24 10.1.0.1/24", "10.0.0.2/24 10.1.0.2/24", "10.1.0.3/24"], "10.1.0.1"),
        (["10.0.0.1/32 172.17.0.1/16", "10.5.0.1/32 172.17.0.1/16"], "10.0.0.1"),
    ],
    ids=["ssh's network", "not ssh's, nor Docker's", "shared by all three", "routed"],
)
def test_hosts_meet_on_a_network_that_all_are_on(machines, expected):
    assert common_address([list(map(IPv4Interface, each.split())) for each in machines]) == expected


def test_one_machine_keeps_to_loopback_though_its_name_resolves_outwards(machines, tmp_path):
    assert srun([machines[0]] * 2, tmp_path, "addresses:horovod") == [(0, "")] * 2
    for addresses in json.loads((tmp_path / "addresses:horovod.json").read_text()):
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_a_host_that_refuses_ssh_is_named(machines, tmp_path):
    first, second = machines
    hosts = ["--hosts", f"{first.address}:1", f"{second.address}:1"]
    [(code, output)] = run_together(
        (first.command(sys.executable, JOB, tmp_path, "meet", *hosts), {})
    )
    assert code == 1
    assert output.startswith("Could not start ranks on distributed.hosts.")
    assert f"{second.address} port 22: Connection refused" in output
    assert "Traceback" not in output


@pytest.fixture
def started_with(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": 0, "SLURM_NTASKS": 8},
        {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1},
        {"RANK": 0, "WORLD_SIZE": 1},
    ],
    ids=["batch script", "srun -n1", "torchrun with one process"],
)
def test_a_process_that_was_started_alone_launches_its_own_ranks(started_with, variables):
    started_with(**variables)
    assert external_rank() is None


def test_the_innermost_launcher_counts(started_with):
    started_with(SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=2, SLURM_STEP_NODELIST="n[1-2]")
    assert (external_launch().host, external_rank()) == ("n1", 1)
    started_with(RANK=5, WORLD_SIZE=8, MASTER_ADDR="n1", MASTER_PORT=1)
    assert external_rank() == 5


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": 4}, "each would train a copy"),
        ({"RANK": 1, "WORLD_SIZE": 2}, "without MASTER_ADDR and MASTER_PORT"),
        ({"RANK": 1, "WORLD_SIZE": 4, "MASTER_ADDR": "n1", "MASTER_PORT": 1}, "started 4 ranks"),
    ],
)
def test_processes_that_cannot_form_the_job_do_not_train_apart(started_with, variables, message):
    started_with(**variables)
    with pytest.raises(UsageError, match=message):
        launch(lambda c, _: None, Placement(2))


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[07-09,12],x", "gpu07"), ("r[1,3]n[02-04]", "r1n02")]
)
def test_slurms_node_lists_are_understood(nodes, first):
    assert first_node(nodes) == first
