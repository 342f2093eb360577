"""Kills training at random moments, resumes it, and compares the end with an unbroken run's.

    python benchmarks/faults.py [--kills 100] [--mishaps 12] [--changes 100] [--seed 0]
        [--ranks 2] [--backend auto]

Each run is killed five times with SIGKILL: while the trial is being built or restored, a moment
after some batch starts, or while a checkpoint is half written. The victim is a rank, or now and
then the whole command. A kill counts as survived if its run ends with the same bits in its final
checkpoint, and the same rows of metrics. The seed fixes the plan; the scheduler has its say too.

Further runs each meet one mishap in their surroundings, at a random batch, and are judged alike.

Others train on three machines, with a fixed `micro_batch_size`, and each goes through ten changes:
a machine is lost or joins. Half use `distributed.hosts`, and half torchrun. A change
counts as survived if its run ends with the bits of an undisturbed one on a single rank.
"""

import argparse
import itertools
import json
import os
import pty
import random
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn

import harness
from harness.launch.ranks import RankFailure
from harness.runs import read_metrics
from harness.runs.checkpoints import open_checkpoint

BATCHES, KILLS_PER_RUN, KILLS_PER_COMMAND = 30, 5, 20
CHANGES_PER_RUN = 10
RUNS_AT_ONCE = 5  # Much of a change is spent in waiting.
# The command's exit code after each. With 130 it has stopped at a checkpoint.
MISHAPS = {
    "closed pipe": 0,
    "full disk": 0,
    "closed terminal": 130,
    "closed terminal under nohup": 0,
    "tracker down": 0,
    "tracker hangs": 0,
}
EXPERIMENT = {
    "entrypoint": "fault_trial:Noisy",
    "hyperparameters": {"global_batch_size": 12},
    "optimizers": {
        "main": {
            "recipe": "torch.AdamW",
            "args": {"lr": 0.01},
            "schedule": "cosine",
            "wrappers": ["ema"],
        }
    },
    "optimizations": {"aggregation_frequency": 3},
    "searcher": {"max_length": {"batches": BATCHES}},
    "scheduling_unit": 5,
    "min_validation_period": {"batches": 11},
    "min_checkpoint_period": {"batches": 4},
}


class Points:
    def __init__(self):
        self.x = torch.randn(81, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = torch.randn(4) + np.random.rand() + random.random()
        return self.x[index] + 0.1 * jitter, self.x[index].sin()


class Noisy(harness.Trial):
    """Has shuffling, augmentation, dropout, BatchNorm and a reducer."""

    def __init__(self, context):
        self.saboteur = Saboteur(context)
        self.context, self.data = context, Points()
        layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4)
        self.model = context.wrap_model(nn.Sequential(*layers))
        self.optimizer = context.build_optimizer("main", self.model)
        self.losses = context.wrap_reducer(np.median, "median", for_validation=False)

    def build_training_data_loader(self):
        return harness.DataLoader(self.data, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.data, 16)

    def evaluate_batch(self, batch):
        return {"loss": nn.functional.mse_loss(self.model(batch[0]), batch[1])}

    def train_batch(self, batch, epoch_idx, batch_idx):
        if "FAULTS_PRINT" in os.environ:
            print("batch", batch_idx, file=sys.stderr if batch_idx % 2 else sys.stdout)
        self.saboteur.before(batch_idx)
        await_mishap(self.context, batch_idx)
        loss = self.evaluate_batch(batch)["loss"]
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.losses.update(loss.item())
        return loss


class Paced(Noisy):
    """Tells a `Cluster` where it is, and waits at the batch that the file `limit` names."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        ranks, heartbeat = self.context.distributed, self.context._run.collectives.heartbeat
        if ranks.rank == 0:
            with open("progress", "a") as progress:
                print(os.getpid(), ranks.size, batch_idx, time.time(), file=progress)
        stopping = Path(f"stopping-at-{batch_idx}")  # Only one rank may have had the signal.
        while batch_idx >= int(Path("limit").read_text()) and not stopping.exists():
            if heartbeat.stop_requested:
                stopping.touch()
            time.sleep(0.02)
        return super().train_batch(batch, epoch_idx, batch_idx)


class Saboteur:
    """Carries out, once, the kill that the project's `fault-<rank>.json` describes."""

    def __init__(self, context):
        self.fault, self.thread = None, threading.Thread(target=self._strike)
        self.checkpoints = context.get_run_folder() / "checkpoints"
        orders = Path(f"fault-{context.distributed.rank}.json")
        if orders.exists():
            self.fault = json.loads(orders.read_text())
            orders.unlink()
            if self.fault["moment"] == "start":
                self.thread.start()
        self.is_too_late = False

    def before(self, batch):
        if self.fault and batch >= self.fault["batch"] and not self.thread.ident:
            self.thread.start()
        if self.fault and batch == BATCHES - 1:  # The run must not get away.
            self.is_too_late = True
            self.thread.join()
            time.sleep(60)

    def _strike(self):
        while self.fault["moment"] == "write" and not self.is_too_late:
            if is_half_written(self.checkpoints):
                break
            time.sleep(0.0005)
        time.sleep(self.fault["delay"])
        is_command = self.fault["victim"] == "command"
        os.kill(int(Path("command.pid").read_text()) if is_command else os.getpid(), signal.SIGKILL)


def await_mishap(context, batch):
    """Holds the run at the batch that `mishap.json` names, until the mishap has happened."""
    orders, heartbeat = Path("mishap.json"), context._run.collectives.heartbeat
    if context.distributed.rank or not orders.exists():
        return
    mishap = json.loads(orders.read_text())
    if batch == mishap["batch"]:
        orders.rename(reached := Path("reached"))
        while reached.exists() or (mishap["stops"] and not heartbeat.stop_requested):
            time.sleep(0.01)


def is_half_written(checkpoints):
    """Whether the newest checkpoint has yet to get its manifest."""
    folders = sorted(checkpoints.glob("batch-*"))
    return bool(folders) and not (folders[-1] / "manifest.json").exists()


class Project:
    """A folder with the trial and its experiment file."""

    def __init__(self, path, ranks=2, backend="auto"):
        path.mkdir(exist_ok=True)
        self.path, self.file, self.ranks = path, path / "experiment.yaml", ranks
        placement = {
            "resources": {"slots_per_trial": ranks, "device": "cpu"},
            "distributed": {"backend": backend},
        }
        self.file.write_text(yaml.safe_dump(EXPERIMENT | placement))
        shutil.copy(__file__, path / "fault_trial.py")

    def run(self, name, *overrides):
        options = {"output": self.path / name, "resume": True, "quiet": True}
        return harness.run(self.file, overrides=overrides, **options)

    def plan(self, rng, victims):
        """One fault for each victim, in the order in which a run meets them."""
        batches = sorted(rng.randrange(BATCHES - 8) for _ in victims)
        moments = rng.choices(["start", "batch", "write"], [1, 4, 5], k=len(victims))
        return [
            {
                "victim": victim,
                "rank": 0 if moment == "write" else rng.randrange(self.ranks),
                "moment": moment,
                "batch": batch,
                "delay": rng.uniform(0, 0.004 if moment == "write" else 0.03),
            }
            for victim, batch, moment in zip(victims, batches, moments, strict=True)
        ]

    def arm(self, fault):
        (self.path / f"fault-{fault['rank']}.json").write_text(json.dumps(fault))

    def run_until_killed(self, name, fault):
        """Returns whether the kill left a checkpoint half written."""
        self.arm(fault)
        if fault["victim"] == "command":
            self._run_command_until_killed(name)
        else:
            try:
                self.run(name)
                raise AssertionError(f"the run outlived {fault}")
            except RankFailure as failure:
                if "SIGKILL" not in str(failure):
                    raise
        return is_half_written(self.path / name / "checkpoints")

    def _run_command_until_killed(self, name):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(self._command(name), cwd=self.path, **output) as process:
            (self.path / "command.pid").write_text(str(process.pid))
            printed, _ = process.communicate()
        assert process.returncode == -signal.SIGKILL, printed

    def run_through(self, name, mishap, batch):
        """Runs the command, which must end as `MISHAPS` says, and with its report."""
        orders = {"batch": batch, "stops": MISHAPS[mishap] != 0}
        (self.path / "mishap.json").write_text(json.dumps(orders))
        with ExitStack() as stack:
            command, output, strike = _surround(self._command(name), mishap, stack)
            options = dict.fromkeys(["stdin", "stdout", "stderr"], output)
            options["env"] = os.environ | {"FAULTS_PRINT": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
            process = stack.enter_context(subprocess.Popen(command, cwd=self.path, **options))
            stack.callback(process.kill)
            while process.poll() is None and not (self.path / "reached").exists():
                time.sleep(0.01)
            strike()
            (self.path / "reached").unlink(missing_ok=True)
            assert process.wait() == MISHAPS[mishap], f"{mishap}: exit code {process.returncode}"
        assert (self.path / name / "report.html").exists(), f"{mishap}: no report"

    def _command(self, name):
        return [sys.executable, "-m", "harness", "run", self.file, "-o", name, "--resume"]

    def ending(self, name):
        """All that a run has computed: its weights, optimizer, generators and metrics."""
        checkpoint = open_checkpoint(self.path / name)
        rows = [
            row | {"time": None, "metrics": row["metrics"] | {"samples_per_second": None}}
            for row in read_metrics(self.path / name / "metrics.jsonl")
        ]
        parts = {part: _bits(checkpoint.load(part)) for part in checkpoint.parts}
        for part in parts.values():
            if isinstance(part, dict):
                part.pop("callbacks", None)  # The tracker's name for the run.
                part.get("engine", {}).pop("calls", None)  # Digests of the trial's code.
        return {"rows": rows} | parts

    def ending_on_any_ranks(self, name):
        """The same, less what each rank keeps for itself."""
        ending = self.ending(name)
        for optimizer in ending["optimizers"]["optimizers"].values():
            del optimizer["draws"]  # Whether a step uses the generators: one rank never looks.
        return {key: part for key, part in ending.items() if not key.startswith("rank-")}


def in_pieces(batches):
    """The settings of a run whose bits do not depend on its ranks."""
    return {"optimizations.micro_batch_size": 3, "searcher.max_length.batches": batches}


def undisturbed_ending(path, settings):
    project = Project(path, ranks=1)
    project.run("undisturbed", *(f"{key}={value}" for key, value in settings.items()))
    return project.ending_on_any_ranks("undisturbed")


def change_machines(path, changes, seed, backend):
    """Prints how long each kind of change took, and returns how many were survived."""
    from benchmarks import clusters  # The trial is a copy of this file, and does without them.

    settings = in_pieces(CHANGES_PER_RUN * clusters.MOST_BATCHES_PER_CHANGE + BATCHES)
    expected, seconds = undisturbed_ending(path / "undisturbed", settings), defaultdict(list)

    def survived(first, kind):
        project = Project(path / f"changes-{first}", backend=backend)
        rng, last = random.Random(f"{seed} {first}"), min(first + CHANGES_PER_RUN, changes)
        title = f"changes {first + 1} to {last}, {kind.name}"
        try:
            with kind(project.path, 3, settings) as cluster:
                for _ in range(first, last):
                    change, took = cluster.change_at_random(rng)
                    seconds[kind.name, change].append(took)
                cluster.finish()
        except (AssertionError, subprocess.TimeoutExpired):
            print(f"{title}: DID NOT GO ON; see {project.path / 'output'}", flush=True)
            return 0
        return (last - first) * _report(title, project.ending_on_any_ranks("run"), expected)

    kinds = itertools.cycle([clusters.UnderTorchrun, clusters.OverSsh])
    with ThreadPoolExecutor(RUNS_AT_ONCE) as threads:
        total = sum(threads.map(survived, range(0, changes, CHANGES_PER_RUN), kinds))
    print(f"Seconds until training goes on, with a host_timeout of {clusters.HOST_TIMEOUT}:")
    for (launcher, change), took in sorted(seconds.items()):
        figures = f"median {statistics.median(took):5.1f}  longest {max(took):5.1f}"
        print(f"  {launcher:<18} {change:<10} {len(took):3} times  {figures}")
    return total


def _report(title, ending, expected):
    differing = [part for part in expected if ending.get(part) != expected[part]]
    verdict = f"DIFFERS in {', '.join(differing)}" if differing else "same bits"
    print(f"{title}: {verdict}", flush=True)
    return not differing


def _surround(command, mishap, stack):
    """The command to run, its output, and the call that makes the mishap happen."""
    if mishap.startswith("tracker"):
        server = stack.enter_context(socket.socket())
        server.bind(("127.0.0.1", 0))
        if mishap == "tracker hangs":
            server.listen()
        arguments = {"tracking_uri": f"http://127.0.0.1:{server.getsockname()[1]}"}
        callbacks = json.dumps({"tracker": {"callback": "mlflow", "args": arguments}})
        return [*command, "--set", f"callbacks={callbacks}"], subprocess.DEVNULL, lambda: None
    if mishap == "full disk":
        return command, stack.enter_context(open("/dev/full", "r+b")), lambda: None
    ours, theirs = os.pipe() if mishap == "closed pipe" else pty.openpty()
    stack.callback(os.close, theirs)
    if "nohup" in mishap:  # What nohup does, but the output stays on the terminal.
        command = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh", *command]
    if "terminal" in mishap:
        command = ["setsid", "--ctty", *command]
    has_struck = threading.Event()

    def read():
        with open(ours, "rb", buffering=0) as output:
            while not has_struck.is_set():
                if select.select([output], [], [], 0.01)[0]:
                    output.read(1 << 16)

    def strike():
        has_struck.set()
        reader.join()

    (reader := threading.Thread(target=read, daemon=True)).start()
    return command, theirs, strike


def _bits(state):
    if isinstance(state, torch.Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, dict):
        return {key: _bits(value) for key, value in state.items()}
    return list(map(_bits, state)) if isinstance(state, list | tuple) else state


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--mishaps", type=int, default=2 * len(MISHAPS))
    parser.add_argument("--changes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", default="auto", choices=["auto", "horovod", "torch"])
    options = parser.parse_args()
    rng, tally = random.Random(options.seed), Counter()
    victims = ["rank" if (n + 1) % KILLS_PER_COMMAND else "command" for n in range(options.kills)]

    project = Project(Path(tempfile.mkdtemp(prefix="faults-")), options.ranks, options.backend)
    project.run("unbroken")
    expected = project.ending("unbroken")
    print(
        "Ranks: {ranks}. Back end: {backend}.".format(
            **open_checkpoint(project.path / "unbroken").info
        )
    )

    def resumes_to_the_same_bits(name, title):
        project.run(name)
        return _report(title, project.ending(name), expected)

    for first in range(0, options.kills, KILLS_PER_RUN):
        name, faults = f"run-{first}", project.plan(rng, victims[first : first + KILLS_PER_RUN])
        tally["half written"] += sum(project.run_until_killed(name, fault) for fault in faults)
        if resumes_to_the_same_bits(name, f"kills {first + 1} to {first + len(faults)}"):
            tally["survived"] += len(faults)
    for number, mishap in zip(range(options.mishaps), itertools.cycle(MISHAPS)):
        name, batch = f"mishap-{number}", rng.randrange(BATCHES - 8)
        project.run_through(name, mishap, batch)
        tally["outlived"] += resumes_to_the_same_bits(name, f"{mishap}, batch {batch}")
    if changes := options.changes:
        tally["changes"] = change_machines(project.path, changes, options.seed, options.backend)

    print(
        f"{tally['survived']} of {options.kills} kills survived. {victims.count('command')} hit "
        f"the whole command; after {tally['half written']} a checkpoint lay half written."
    )
    print(f"{tally['outlived']} of {options.mishaps} mishaps outlived.")
    print(f"{tally['changes']} of {changes} losses and joins of machines survived.")
    wanted = {"survived": options.kills, "outlived": options.mishaps, "changes": changes}
    if any(tally[key] < number for key, number in wanted.items()):
        sys.exit(f"The runs are kept in {project.path}.")
    shutil.rmtree(project.path)


if __name__ == "__main__":
    main()
