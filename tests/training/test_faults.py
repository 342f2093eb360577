"""Real signals to real processes cost a run nothing but time."""

import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.faults import Project
from harness.launch.failure import RankFailure
from harness.runs import RunFolder
from harness.runs.checkpoints import open_checkpoint
from harness.runs.storage import Storage
from tests.jobs import run_jobs
from tests.training.trials import Simple, settings

pytestmark = pytest.mark.long

PATIENT_TRIAL = """
import pathlib, time
from fault_trial import Noisy

class Patient(Noisy):
    def train_batch(self, batch, epoch_idx, batch_idx):
        heartbeat = self.context._run.collectives.heartbeat
        while batch_idx == 12 and not heartbeat.stop_requested:
            pathlib.Path("waiting").touch()
            time.sleep(0.02)
        return super().train_batch(batch, epoch_idx, batch_idx)
"""


class FailsDuringWrite(Simple):
    """Rank 1 fails in the batch after a checkpoint, which the storage takes a second to commit."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == 0:
            publish = Storage.publish
            Storage.publish = lambda *arguments: time.sleep(1) or publish(*arguments)
        if batch_idx == 2 and self.context.distributed.rank == 1:
            raise KeyError("bad label")
        return super().train_batch(batch, epoch_idx, batch_idx)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("faults"), ranks=2, backend="torch")
    project.run("unbroken")
    return project


def test_kills_at_random_moments_change_no_bit(project):
    faults = project.plan(random.Random(1), ["rank"] * 4)
    assert {fault["moment"] for fault in faults} >= {"batch", "write"}
    for fault in faults:
        project.run_until_killed("killed", fault)
    project.run("killed")
    assert project.ending("killed") == project.ending("unbroken")


def test_a_trial_restarts_after_a_rank_is_killed(project):
    project.arm({"victim": "rank", "rank": 1, "moment": "batch", "batch": 14, "delay": 0})
    assert project.run("restarted", "max_restarts=1").state == "completed"
    assert RunFolder(project.path / "restarted").record()["restarts"] == 1
    assert project.ending("restarted") == project.ending("unbroken")


def test_another_ranks_failure_does_not_cost_the_checkpoint_that_is_being_written(tmp_path):
    config = settings(4, min_checkpoint_period={"batches": 2})
    with pytest.raises(RankFailure, match="bad label"):
        run_jobs({"job": (FailsDuringWrite, config, tmp_path)}, 2, "torch")
    assert open_checkpoint(tmp_path).batches == 2


def test_sigterm_checkpoints_and_the_printed_command_finishes_the_run(project):
    (project.path / "patient.py").write_text(PATIENT_TRIAL)
    program = Path(sys.executable).with_name("harness")
    command = [program, "run", project.file, "--set", "entrypoint=patient:Patient", "-o", "term"]
    options = {"cwd": project.path, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **options) as process:
        while process.poll() is None and not (project.path / "waiting").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate()
    assert process.returncode == 130, output
    assert open_checkpoint(project.path / "term").batches == 15  # where the ranks next talk

    first, *arguments = shlex.split(output.splitlines()[-1])
    resumed = subprocess.run([program.with_name(first), *arguments], text=True, **options)
    assert resumed.returncode == 0, resumed.stdout
    assert project.ending("term") == project.ending("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["closed terminal", "closed terminal under nohup"])
def test_a_mishap_around_the_command_changes_no_bit(project, mishap):
    project.run_through(mishap, mishap, batch=random.Random(mishap).randrange(20))
    project.run(mishap)
    assert project.ending(mishap) == project.ending("unbroken")
