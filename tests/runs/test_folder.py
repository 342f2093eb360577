"""A run's record, provenance and lock."""

import json
import math
import os
import signal
import subprocess
from importlib.metadata import version

import pytest

from harness.config import load
from harness.errors import UsageError
from harness.runs import RunFolder
from harness.runs.files import differences
from harness.runs.lock import is_locked
from harness.runs.summary import read
from tests.runs.helpers import exit_code, fork, make_config, make_run
from tests.runs.test_store import save


def test_the_config_comes_back_equal_from_the_record_and_from_its_yaml(tmp_path):
    config = make_config(hyperparameters={"layers": [1, 2], "limit": math.inf, "lr": 1e-5})
    folder = RunFolder(tmp_path / "run")
    assert not folder.exists()
    folder.create(config, tmp_path, seed=7)
    assert folder.config() == config == load(folder.path / "config.yaml").config
    assert folder.record().items() >= {"seed": 7, "state": "running", "format": 1}.items()


def test_changes_to_the_config_are_listed_by_dotted_key():
    configs = make_config(), make_config(hyperparameters={"lr": 0.2}, data={"path": "x"})
    found = differences([config.model_dump(mode="json") for config in configs])
    assert found == {"hyperparameters.lr": [0.1, 0.2], "data.path": [None, "x"]}


def test_starting_again_keeps_identity_results_and_the_first_provenance(tmp_path):
    folder = make_run(tmp_path / "run")
    before, provenance = folder.record(), folder.provenance()
    folder.create(make_config(max_restarts=3), tmp_path, seed=0)
    assert all(folder.record()[key] == before[key] for key in ("id", "created", "metrics"))
    assert (folder.config().max_restarts, folder.provenance()) == (3, provenance)
    assert (folder.path / "provenance-2.json").exists()


def test_the_commit_a_diff_that_applies_and_the_packages_are_recorded(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    git("init", "-q")
    (tmp_path / "model.py").write_text("width = 1\n")
    git("add", "model.py")
    git("commit", "-qm", "First")
    (tmp_path / "model.py").write_text("width = 2\n")
    (tmp_path / "notes.txt").touch()
    found = make_run(tmp_path / "run").provenance()
    assert found["git"]["commit"] == git("rev-parse", "HEAD").strip()
    assert found["git"]["dirty"] and "notes.txt" in found["git"]["untracked"]
    assert found["packages"]["torch"] == version("torch")
    assert found["hardware"]["cores"] == os.cpu_count()
    git("apply", "--reverse", "run/git.diff")
    assert (tmp_path / "model.py").read_text() == "width = 1\n"


def test_updates_from_several_processes_are_all_kept(tmp_path):
    folder = make_run(tmp_path / "run")

    def update(name):
        for index in range(10):
            folder.update(**{f"{name}{index}": index})

    children = [fork(lambda name=name: update(name)) for name in "xyz"]
    assert [exit_code(child) for child in children] == [0, 0, 0]
    assert folder.record().keys() >= {f"{name}{index}" for name in "xyz" for index in range(10)}


@pytest.mark.parametrize(
    ("content", "message"),
    [(json.dumps({"format": 2}), "Upgrade"), ("{", "not valid JSON"), ("[]", "no format number")],
)
def test_a_record_that_cannot_be_read_is_explained(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        RunFolder(tmp_path).record()


def test_moving_the_storage_without_its_checkpoints_is_refused(tmp_path):
    folder, moved = make_run(tmp_path / "run"), make_config(checkpoint_storage="elsewhere")
    folder.update(checkpoint=save(folder.checkpoints(), 5))
    with pytest.raises(UsageError, match="Change it back, or copy them"):
        folder.create(moved, tmp_path, seed=0)
    (folder.path / "checkpoints").rename(tmp_path / "elsewhere" / folder.record()["id"])
    folder.create(moved, tmp_path, seed=0)
    assert folder.checkpoints(moved).latest(pytest.fail).batches == 5


def test_an_unknown_kind_of_storage_is_refused_at_the_start(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot open s4://bucket.*s4"):
        make_run(tmp_path / "run", checkpoint_storage="s4://bucket")


def test_a_second_holder_is_refused_in_this_process_and_in_another(tmp_path):
    folder = RunFolder(tmp_path / "run")

    def be_refused(holder):
        with pytest.raises(UsageError, match=f"in use by {holder}"), folder.lock():
            pass

    with folder.lock():
        be_refused("this process")
        assert is_locked(folder.path)  # Neither of these two may cost us the lock.
        assert exit_code(fork(lambda: be_refused(f"process {os.getppid()}"))) == 0
    assert not is_locked(folder.path)


def test_a_killed_run_shows_as_died_and_is_unlocked_though_its_child_lives_on(tmp_path):
    folder = make_run(tmp_path / "run", state="running")
    reader, writer = os.pipe()

    def hold():
        with folder.lock():
            os.write(writer, str(fork(signal.pause)).encode())
            signal.pause()

    holder = fork(hold)
    os.close(writer)
    worker = int(os.read(reader, 20))
    try:
        state_while_alive = read(folder.path).state
        os.kill(holder, signal.SIGKILL)
        exit_code(holder)
        assert (state_while_alive, read(folder.path).state) == ("running", "died")
        with folder.lock():
            assert read(folder.path).state == "running"
    finally:
        os.kill(worker, signal.SIGKILL)
        os.close(reader)
