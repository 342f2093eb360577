"""A run of the fault benchmark's `Paced` trial, on machines that are lost and come back.

The machines are network namespaces, with a rank each. The second one stays: it has the command, or
torchrun's rendezvous. The first has rank 0 whenever it is there.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from harness.runs.files import write_file
from tests.launch.machines import network_of, ssh_server

LOSSES = ("SIGTERM", "SIGKILL", "dead link")
HOST_TIMEOUT = 4
MOST_BATCHES_PER_CHANGE = 12
PATIENCE = 300


class Position(NamedTuple):
    """Where rank 0 was at some time."""

    pid: int
    ranks: int
    batch: int
    time: float


class Cluster(ExitStack):
    """Within its block, the run is under way on all machines."""

    def __init__(self, folder, size, overrides):
        super().__init__()
        self.folder, self.size, self.present = folder, size, set(range(size))
        self.settings = {
            "entrypoint": "fault_trial:Paced",
            "resources.slots_per_trial": size,
            "resources.min_slots": 1,
            "distributed.host_timeout": HOST_TIMEOUT,
            **overrides,
        }

    def __enter__(self):
        with ExitStack() as stack:
            stack.push(self)
            self.machines = self.enter_context(network_of(self.size))
            for each in self.machines:
                self.callback(each.kill)
            self.log = self.enter_context((self.folder / "output").open("w"))
            (self.folder / "progress").write_text("")
            self.allow(0)
            self.start()
            self._await_launch(after=0)
            stack.pop_all()
        return self

    def allow(self, batch):
        """Lets the run train up to this batch."""
        self.limit = batch
        write_file(self.folder / "limit", str(batch).encode())

    def train_to(self, batch):
        self.allow(batch)
        self.wait(lambda: self.positions()[-1].batch >= batch)

    def lose(self, number, how):
        """Returns the seconds until the others train again."""
        self.present.remove(number)
        machine, began = self.machines[number], time.time()
        {"SIGTERM": self.terminate, "SIGKILL": self.kill, "dead link": self.cut}[how](machine)
        return self._await_launch(after=began) - began

    def join(self, number):
        """Returns the seconds until it trains with the others."""
        self.present.add(number)
        machine, began = self.machines[number], time.time()
        self.bring_back(machine)
        return self._await_launch(after=began) - began

    def change_at_random(self, rng):
        """Loses a machine or takes one in, amid training. Returns which, and the seconds lost."""
        self.train_to(self.limit)
        self.allow(self.limit + rng.randint(4, MOST_BATCHES_PER_CHANGE))
        time.sleep(rng.uniform(0, 0.1))
        number = rng.choice([each for each in range(self.size) if each != 1])
        if number not in self.present:
            return "join", self.join(number)
        return (how := rng.choice(LOSSES)), self.lose(number, how)

    def finish(self):
        """Returns what was printed."""
        self.allow(sys.maxsize)
        assert self.launcher.wait(PATIENCE) == 0, self.output()
        return self.output()

    def output(self):
        return (self.folder / "output").read_text()

    def positions(self):
        lines = (self.folder / "progress").read_text().split("\n")[:-1]
        return [Position(*map(json.loads, line.split())) for line in lines]

    def kill(self, machine):
        machine.kill()

    def cut(self, machine):
        machine.cut_link()

    def spawn(self, machine, before, env, **settings):
        flags = [f"--set={key}={value}" for key, value in (self.settings | settings).items()]
        command = ["-m", "harness", "run", "experiment.yaml", "-o", "run", "--resume", *flags]
        process = subprocess.Popen(
            machine.command(sys.executable, *before, *command),
            cwd=self.folder,
            env=env,
            stdout=self.log,
            stderr=self.log,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _await_launch(self, after):
        """When a launch that has all the present machines came to its first batch."""

        def began():
            firsts = {each.pid: each for each in reversed(self.positions())}.values()
            latest = max(firsts, key=lambda each: each.time, default=Position(0, 0, 0, 0))
            ranks = min(len(self.present), self.settings["resources.slots_per_trial"])
            return latest.ranks == ranks and latest.time > after and latest.time

        return self.wait(began)

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.launcher.poll() is None and time.monotonic() < deadline, self.output()
            time.sleep(0.05)
        return result


class OverSsh(Cluster):
    """The command starts the ranks."""

    name = "distributed.hosts"

    def start(self):
        self.servers = {each: self.enter_context(ExitStack()) for each in self.machines}
        for each in self.machines:
            env = self.bring_back(each)
        hosts = json.dumps([f"{each.address}:1" for each in self.machines])
        self.launcher = self.spawn(self.machines[1], [], env, **{"distributed.hosts": hosts})

    def bring_back(self, machine):
        """What ran behind a dead link is left to find out by itself."""
        self.servers[machine].close()
        machine.mend_link()
        return self.servers[machine].enter_context(ssh_server(machine, self.folder))

    def terminate(self, machine):
        """As when a machine is drained: it takes no more logins, and its rank has a signal."""
        self.servers[machine].close()
        for each in machine.processes():
            with suppress(psutil.Error):
                if each.cmdline()[:1] and each.cmdline()[0].startswith("harness: rank"):
                    each.terminate()


class UnderTorchrun(Cluster):
    """torchrun's elastic mode, with its own waits cut from 30 and 15 seconds to 10 and 12."""

    name = "torchrun"

    def start(self):
        self.agents = {}
        for each in self.machines:
            self.bring_back(each)
        self.launcher = self.agents[self.machines[1]]

    def bring_back(self, machine):
        machine.kill()
        machine.mend_link()
        # With much less, a busy node misses each round, or is taken for dead.
        waits = "last_call_timeout=10,keep_alive_interval=1,keep_alive_max_attempt=12"
        torchrun = [
            *("-m", "torch.distributed.run", f"--nnodes=1:{self.size}", "--max-restarts=100"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={self.machines[1].address}"),
            *(f"--rdzv-conf={waits}", f"--local-addr={machine.address}"),
            f"--log-dir={self.folder / 'torchrun'}",
        ]
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        self.agents[machine] = self.spawn(machine, torchrun, os.environ | variables)

    def terminate(self, machine):
        self.agents[machine].send_signal(signal.SIGTERM)
