"""What a process does about torchrun's restarts. `test_elastic.py` has torchrun itself."""

import signal
import subprocess
import sys
import threading

import pytest

from harness.errors import UsageError
from harness.launch import torchrun
from harness.launch.ranks import Placement, check_placement
from harness.runs.lock import lock_folder
from tests.launch.support import survivors

ELASTIC = Placement(4, min_ranks=2)
HOLDS_FOLDER = """
import os, pathlib, sys, time
from harness.launch.placement import Placement
from harness.launch.torchrun import prepare_for_restarts
from harness.runs.lock import lock_folder

prepare_for_restarts(Placement(), folder := pathlib.Path(sys.argv[1]))
with lock_folder(folder):
    print(os.getpid(), flush=True)
    time.sleep(600)
"""


@pytest.fixture
def started(monkeypatch):
    monkeypatch.setattr(torchrun, "signal_at_parents_death", lambda _: None)  # Not pytest's.

    def as_rank_0_of(size, restarts=3, agent_store=False):
        variables = {"RANK": 0, "WORLD_SIZE": size, "MASTER_ADDR": "localhost", "MASTER_PORT": 1}
        elastic = {"RUN_ID": "none", "MAX_RESTARTS": restarts, "USE_AGENT_STORE": agent_store}
        variables |= {f"TORCHELASTIC_{name}": value for name, value in elastic.items()}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return as_rank_0_of


@pytest.mark.parametrize(
    ("size", "placement", "refusal"),
    [
        (1, ELASTIC, "started 1 rank, but resources.min_slots is 2"),
        (2, ELASTIC, None),
        (4, ELASTIC, None),
        (5, ELASTIC, r"slots_per_trial is 4.*slots_per_trial=5\.$"),
        (2, Placement(4), "If machines come and go, set resources.min_slots"),
        (5, Placement(1), None),
    ],
)
def test_the_ranks_are_between_min_slots_and_slots_per_trial(started, size, placement, refusal):
    started(size)
    if refusal is None:
        check_placement(placement)
    else:
        with pytest.raises(UsageError, match=refusal):
            check_placement(placement)


def test_only_torchruns_last_process_of_an_elastic_run_trains_alone(started):
    assert torchrun.fit_to_torchrun(Placement(4, min_ranks=1)).ranks == 4
    started(1)
    assert torchrun.fit_to_torchrun(Placement(4, min_ranks=1)).ranks == 1
    assert torchrun.fit_to_torchrun(Placement(4)).ranks == 4


def test_an_elastic_command_that_could_not_go_on_says_so(started, tmp_path, monkeypatch, recwarn):
    started(2, restarts=0, agent_store=True)
    monkeypatch.setenv("PET_NNODES", "2:2")
    torchrun.prepare_for_restarts(ELASTIC, None)
    assert not recwarn

    monkeypatch.setenv("PET_NNODES", "1:2")
    with pytest.raises(UsageError, match="Add --output DIR --resume"):
        torchrun.prepare_for_restarts(ELASTIC, None)
    torchrun.prepare_for_restarts(Placement(), None)
    remedies = "--resume", "--max-restarts", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    assert all(remedy in str(each.message) for remedy, each in zip(remedies, recwarn, strict=True))

    recwarn.clear()
    started(2)
    torchrun.prepare_for_restarts(ELASTIC, tmp_path)
    assert not recwarn


def test_the_folder_is_awaited_and_its_holder_ends_with_its_parent(started, tmp_path):
    started(1, restarts=0)
    holding = [sys.executable, "-Wignore", "-c", HOLDS_FOLDER, tmp_path]
    command = ["sh", "-c", '"$@"; exit', "--nnodes=1:2", *holding]  # It stands in for torchrun.
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            holder = int(parent.stdout.readline())
            started(1)
            with pytest.raises(UsageError, match=f"waiting for process {holder} on .* to let go"):
                torchrun.prepare_for_restarts(Placement(min_ranks=1, timeout=0.1), tmp_path)
            threading.Timer(0.2, parent.send_signal, [signal.SIGKILL]).start()
            torchrun.prepare_for_restarts(Placement(min_ranks=1, timeout=60), tmp_path)
            with lock_folder(tmp_path):
                assert not survivors([holder])
        finally:
            parent.kill()
