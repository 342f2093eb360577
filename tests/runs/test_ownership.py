"""A run's work stays its own, and nothing stands in for it unannounced."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.runs import RunFolder, open_checkpoint
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import write_checkpoint
from tests.runs.helpers import make_config
from tests.runs.in_process import (
    Slope,
    command,
    export,
    one_rank_here,
    serial,
    train,
    write_project,
)
from tests.runs.test_store import save

SEARCH = {"name": "random", "max_trials": 2, "max_concurrent_trials": 1}
SEARCH |= {"max_length": {"batches": 6}}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SCRATCH", raising=False)
    with one_rank_here():
        yield


def trained(storage=None, output="a", **settings):
    file = write_project(Path("project").absolute(), storage, **settings)
    result = train(file, output, 6)
    assert result.code == 0, result.text
    return file


def files(folder="."):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in found}


def shown(run):
    return json.loads(command("show", run, "--json").text)


def as_first_release(run):
    """Takes out the keys that it did not record."""
    for file in Path(run).rglob("run.json"):
        new = "folder", "store", "starts", "best_checkpoint_metric", "storage_fault"
        record = json.loads(file.read_text())
        file.write_text(json.dumps({key: record[key] for key in record if key not in new}))


@pytest.fixture(params=["today", "first release"])
def age(request, monkeypatch):
    """Gives a function to call on a run once it is trained."""
    if request.param == "today":
        return lambda run: None
    unsigned = pytest.MonkeyPatch()
    request.addfinalizer(unsigned.undo)
    unsigned.setattr(
        "harness.runs.store.store.write_checkpoint",
        lambda to, parts, header, reuse: write_checkpoint(
            to, parts, header | {"start": None}, reuse
        ),
    )
    return lambda run: (as_first_release(run), unsigned.undo())


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [("checkpoints", "does not exist"), ("checkpoints/*/manifest.json", "has no manifest.json")],
)
def test_a_run_whose_checkpoints_are_not_found_changes_nothing(age, pattern, problem):
    file = trained()
    age("a")
    for path in Path("a").glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before, refusal = files(), train(file, "a", 8)
    assert refusal.code == 2 and f"{Path('a/checkpoints').absolute()} {problem}" in refusal.text
    assert "batch 6, but none is found" in train(file, "a", 6).text
    assert "batch 6, but none is found" in export("a").text
    assert files() == before


def test_a_checkpoint_that_lost_its_manifest_is_named_and_kept_until_it_is_passed():
    file = trained()
    Path("a/checkpoints/batch-000000006/manifest.json").unlink()
    assert "manifest.json is missing. Using the one at batch 4" in train(file, "a", 7).text
    assert export("a").weight == serial([1] * 7)


@pytest.mark.parametrize("searcher", [{}, {"searcher": SEARCH}], ids=["run", "search"])
def test_a_copy_gets_storage_of_its_own(age, searcher):
    file = trained("../store", **searcher)
    age("a")
    before = files("store")
    shutil.copytree("a", "b")
    assert "is a copy" in train(file, "b", 12, "hyperparameters.slope=2").text
    assert files("store").items() > before.items()
    trial = "/trials/0002" * bool(searcher)
    assert export(f"a{trial}").weight == serial([1] * 6)
    assert export(f"b{trial}").weight == serial([1] * 6 + [2] * 6)
    assert "copy" not in train(file, "a", 12).text
    assert export(f"a{trial}").weight == serial([1] * 12)


def test_a_copy_has_the_files_that_callbacks_added_to_a_checkpoint():
    file = trained("../store")
    (added := Path(shown("a")["checkpoint"], "tokenizer/vocabulary.txt")).parent.mkdir()
    added.write_text("words")
    shutil.copytree("a", "b")
    assert "is a copy" in train(file, "b", 6).text
    assert Path(shown("b")["checkpoint"], "tokenizer/vocabulary.txt").read_text() == "words"


def test_a_copy_of_a_link_to_checkpoints_becomes_a_folder_of_its_own(age):
    file = trained()
    age("a")
    os.rename("a/checkpoints", "scratch")
    os.symlink(Path("scratch").absolute(), "a/checkpoints")
    shutil.copytree("a", "b", symlinks=True)
    before = files("scratch")
    assert "is a copy" in train(file, "b", 12, "hyperparameters.slope=2").text
    assert files("scratch") == before
    assert export("b").weight == serial([1] * 6 + [2] * 6)
    assert "copy" not in train(file, "a", 12).text and os.path.islink("a/checkpoints")
    assert export("a").weight == serial([1] * 12)


def test_a_store_that_the_checkpoints_have_left_need_not_be_reachable(age):
    file = trained("../old")
    age("a")
    os.rename("old", "new")
    os.symlink("old", "old")  # Listing it fails, as with a mount that has gone stale.
    result = train(file, "a", 8, "checkpoint_storage=../new")
    assert result.code == 0, result.text
    assert export("a").weight == serial([1] * 8)


def test_a_finished_copy_that_was_resumed_outlives_its_originals_retention():
    file = trained("../store", searcher=SEARCH)
    shutil.copytree("a", "b")
    assert train(file, "b", 6).code == train(file, "a", 12).code == 0
    assert export("b/trials/0002").weight == serial([1] * 6)


def test_a_backup_put_in_its_originals_place_is_not_given_the_later_weights():
    file = trained({"url": "../store", "save_trial_latest": 9})
    shutil.copytree("a", "backup")
    train(file, "a", 8, "hyperparameters.slope=2")
    os.rename("a", "later")
    os.rename("backup", "a")
    assert export("a").weight == serial([1] * 6)
    assert "is a copy" in train(file, "a", 10).text
    assert export("a").weight == serial([1] * 10)
    assert export("later").weight == serial([1] * 6 + [2] * 2)


@pytest.mark.parametrize("storage", [None, "store", "../store"])
def test_a_moved_project_keeps_its_storage_and_shows_its_new_paths(age, storage):
    trained(storage, "project/runs/a")
    age("project/runs/a")
    os.renames("project", "elsewhere/project")
    os.rename("elsewhere/project/runs/a", run := "elsewhere/project/runs/b")
    assert all(Path(shown(run)[key]).is_dir() for key in ("checkpoint", "best_checkpoint"))
    before = os.path.dirname(shown(run)["checkpoint"])
    result = train("elsewhere/project/experiment.yaml", run, 10)
    assert ("They stay there" in result.text) == (storage == "../store")
    assert os.path.dirname(shown(run)["checkpoint"]) == before
    assert export(run).weight == serial([1] * 10)


@pytest.mark.parametrize("searcher", [{}, {"searcher": SEARCH}], ids=["run", "search"])
@pytest.mark.parametrize("batch", [0, 5])
def test_a_run_does_not_write_to_a_folder_that_has_gone_to_another(monkeypatch, searcher, batch):
    def replace_folder(context, index):
        if index == batch and not theirs:
            shutil.rmtree("../a", ignore_errors=True)
            RunFolder("../a/trials/0001" if searcher else "../a").create(make_config(), Path(), 0)
            theirs.update(files(Path("../a").resolve()))

    theirs = {}
    monkeypatch.setattr(Slope, "before_batch", staticmethod(replace_folder))
    file = write_project(Path("project"), checkpoint_policy="none", scheduling_unit=1, **searcher)
    result = train(file, "a", 6)
    assert result.code == 1 and "removed, moved or replaced" in result.text
    assert files(Path("a").resolve()) == theirs


@pytest.mark.parametrize(
    "harm",
    [
        lambda best: os.truncate(best / "manifest.json", 9),
        lambda best: os.truncate(best / "models.safetensors", 9),
        lambda best: (best / "manifest.json").unlink(),
        shutil.rmtree,
    ],
)
def test_the_second_best_does_not_stand_in_for_a_lost_best(age, harm):
    trained()
    age("a")
    harm(Path("a/checkpoints/batch-000000002"))
    result = export("a", "--best")
    assert result.code == 1 and "batch-000000002 is " in result.text


def test_the_weights_of_a_best_that_lost_its_manifest_are_never_removed(age):
    file = trained()
    age("a")
    Path("a/checkpoints/batch-000000002/manifest.json").unlink()
    before = files("a/checkpoints/batch-000000002")
    assert "It was the run's best" in train(file, "a", 10).text
    assert train(file, "a", 12).code == 0
    assert files("a/checkpoints/batch-000000002").items() >= before.items()


def test_a_best_validation_that_has_no_checkpoint_is_told_of():
    trained({"save_trial_best": 0})
    result = export("a", "--best")
    assert "loss 0.1 at batch 2, has no whole checkpoint" in result.text
    assert result.weight == serial([1] * 4)
    assert "batch-000000004 (loss 2.1)" in command("show", "a").text


def test_a_best_checkpoint_that_retention_removed_is_not_taken_for_lost():
    trained({"save_trial_best": 0, "save_trial_latest": 1})
    save(RunFolder("a").checkpoints(), 7)
    with pytest.warns(match="has a metric: using the latest"):
        assert open_checkpoint("a", best=True).batches == 7


def test_the_second_best_trial_does_not_stand_in_for_a_damaged_one():
    trained(searcher=SEARCH)
    Path("a/trials/0001/run.json").write_text("{")
    result = export("a")
    assert result.code == 2 and "trials/0001, is missing or damaged" in result.text


def test_lost_metrics_are_told_of_once():
    file = trained()
    Path("a/metrics.jsonl").unlink()
    assert "has lost 6 of its rows" in train(file, "a", 8).text
    assert "has lost" not in train(file, "a", 10).text


def test_a_trial_that_failed_for_a_full_disk_is_tried_again(age, monkeypatch):
    def create(storage, name):
        if "0002/checkpoints/batch-000000004" in storage.location:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(storage, name)

    file, real = write_project(Path("project"), searcher=SEARCH), Storage.create
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "create", create)
        result = train(file, "a", 6)
    assert result.code == 1 and "the storage failed trial 0002" in result.text
    age("a")
    assert train(file, "a", 6).code == 0
    assert [trial["state"] for trial in shown("a")["trials"]] == ["completed"] * 2
    assert export("a/trials/0002").weight == serial([1] * 6)


def test_a_search_goes_by_the_kind_of_an_error_and_not_by_its_words(monkeypatch):
    def fail(context, index):
        if context.get_trial_id() == 2:
            raise HarnessError("Cannot write so large a batch: quota exceeded.")

    monkeypatch.setattr(Slope, "before_batch", staticmethod(fail))
    file = write_project(Path("project"), searcher=SEARCH)
    assert train(file, "a", 6).code == 0
    assert "nothing to do" in train(file, "a", 6).text


def test_a_search_names_each_trial_that_it_cannot_go_on_with():
    file = trained(searcher=SEARCH)
    shutil.rmtree("a/trials/0001/checkpoints")
    Path("a/trials/0002/run.json").unlink()
    before, refusal = files(), train(file, "a", 8)
    assert "0001 recorded a checkpoint" in refusal.text and "0002 has lost its" in refusal.text
    assert (refusal.code, files()) == (2, before)
    shutil.rmtree("a/trials")
    assert train(file, "a", 8).code == 0
    Path("a/journal.jsonl").unlink()
    assert "journal.jsonl has no record of a/trials/0001" in train(file, "a", 8).text


@pytest.mark.parametrize("storage", ["$SCRATCH/ck", "${SCRATCH}/ck", "~/scratch/ck"])
def test_paths_expand_variables_and_the_home_folder(tmp_path, monkeypatch, storage):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    trained(storage, output=f"{storage}-run")
    assert shown("scratch/ck-run")["checkpoint"].startswith(f"{tmp_path}/scratch/ck/")
    trained(initial_weights=f"{storage}-run")
    assert export("a").weight > serial([1] * 6)
    monkeypatch.delenv("SCRATCH")
    assert export("scratch/ck-run").weight == serial([1] * 6)


@pytest.mark.parametrize("key", ["checkpoint_storage", "initial_weights"])
def test_an_unset_variable_is_refused_before_anything_is_made(key):
    file = write_project(Path("project"), **{key: "$SCRATCH/ck"})
    for result in command("check", file), train(file, "a", 6):
        assert result.code == 2 and "experiment.yaml:" in result.text
        assert "SCRATCH, which is not set" in result.text
    assert list(files()) == [file]


def test_a_shells_default_value_does_not_become_the_name_of_a_folder():
    result = train(write_project(Path("project"), "${SCRATCH:-scratch}/ck"), "a", 6)
    assert result.code == 2 and "only $NAME and ${NAME} are expanded" in result.text


@pytest.mark.parametrize("is_set", [True, False])
def test_a_search_in_a_folder_named_after_a_variable_still_resumes(tmp_path, monkeypatch, is_set):
    trained("$$SCRATCH/ck", searcher=SEARCH)
    for file in [*Path("a").rglob("run.json"), Path("project/experiment.yaml")]:
        file.write_text(file.read_text().replace("$$", "$"))
    as_first_release("a")
    for file in Path("a").rglob("run.json"):
        starts = [json.loads(m.read_text())["start"] for m in Path().rglob("manifest.json")]
        file.write_text(json.dumps(json.loads(file.read_text()) | {"starts": starts}))
    if is_set:
        monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    result = train("project/experiment.yaml", "a", 8, "searcher.max_trials=3")
    assert result.code == 0, result.text
    in_literal = ["$SCRATCH" in trial["checkpoint"] for trial in shown("a")["trials"]]
    assert in_literal == [True, True, not is_set]
    assert export("a/trials/0002").weight == serial([1] * 8)


def test_a_run_that_has_a_checkpoint_does_without_its_initial_weights():
    trained(output="source")
    file = trained(initial_weights="../source")
    shutil.rmtree("source")
    assert train(file, "a", 8).code == 0
