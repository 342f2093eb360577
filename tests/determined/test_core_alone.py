"""The Core API in a script that plain `python` runs: its store, and calls that are wrong."""

import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.determined import core
from harness.determined.core.checkpoint import merged_metadata
from harness.errors import HarnessError, UsageError
from harness.runs import RunFolder, read_metrics
from harness.runs.checkpoints import DamagedCheckpoint, load_weights
from harness.runs.script_checkpoints import ScriptCheckpoints


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])


def store(context, steps, text, name="state"):
    with context.checkpoint.store_path({"steps_completed": steps}) as (path, storage_id):
        (path / name).write_text(text)
    assert (path / name).read_text() == text
    return storage_id


def restore(context, storage_id, name="state"):
    with context.checkpoint.restore_path(storage_id) as path:
        return (path / name).read_text()


def only_run():
    [folder] = Path("runs").iterdir()
    return RunFolder(folder)


def test_a_script_gets_a_run_with_its_metrics_and_report():
    with core.init() as context:
        assert [each.length for each in [next(context.searcher.operations())]] == [1]
        context.train.report_validation_metrics(5, {"loss": 0.25})
        context.train.report_metrics("probe", 5, {"loss": 9})
        context.train.set_metadata({"split": "a"})
        assert context.train.get_metadata() == {"split": "a"}
        store(context, 5, "weights")
    record = (run := only_run()).record()
    assert (record["state"], record["batches"], record["best_metric"]) == ("completed", 5, 0.25)
    assert Path(record["best_checkpoint"], "state").read_text() == "weights"
    assert [row["kind"] for row in read_metrics(run.metrics_file)] == ["validation", "probe"]
    assert '"name":"probe/loss"' in (run.path / "report.html").read_text()
    for use in harness.load_trial, harness.evaluate, load_weights:
        with pytest.raises(UsageError, match="holds a script's own files"):
            use(run.path)


@pytest.mark.parametrize(("auto_ack", "state"), [(True, "interrupted"), (False, "completed")])
def test_a_signal_interrupts_a_script_that_acknowledges_it(auto_ack, state):
    with pytest.raises(SystemExit) as exit, core.init() as context:
        assert not context.preempt.should_preempt()
        signal.raise_signal(signal.SIGTERM)
        assert context.preempt.should_preempt(auto_ack)
        sys.exit(0)
    assert (exit.value.code, only_run().record()["state"]) == (130 if auto_ack else 0, state)


def test_each_id_keeps_its_files_whatever_the_steps():
    with core.init() as context:
        ids = {
            text: store(context, steps, text) for steps, text in zip([7, 7, 3], "abc", strict=True)
        }
        named = store(context, 1, "mine", name="manifest.json")
        context.checkpoint.delete(ids.pop("a"))
        assert {text: restore(context, each) for text, each in ids.items()} == {"b": "b", "c": "c"}
        assert restore(context, named, "manifest.json") == "mine"
        context.checkpoint.delete(named)
        assert context.checkpoint.get_metadata(ids["c"]) == {"steps_completed": 3}
    assert ScriptCheckpoints.of(only_run()).newest(pytest.fail).id == ids["c"]
    with core.init() as context:
        assert restore(context, ids["b"]) == "b"
        with pytest.raises(UsageError, match="there is no checkpoint at"):
            restore(context, named)


def test_a_damaged_checkpoint_is_refused_and_passed_over():
    with core.init() as context:
        whole, damaged = store(context, 1, "one"), store(context, 2, "two")
        with pytest.raises(KeyError), context.checkpoint.store_path({"steps_completed": 3}):
            raise KeyError
        (only_run().path / "checkpoints/batch-000000002/state").write_text("TWO")
        with pytest.raises(DamagedCheckpoint, match="state does not match its checksum"):
            restore(context, damaged)
    told = []
    assert ScriptCheckpoints.of(only_run()).newest(told.append).id == whole
    assert "Using the one at batch 1" in told[0]


def test_a_step_that_is_stored_again_replaces_its_damaged_checkpoint():
    with core.init() as context:
        store(context, 2, "two")
        (only_run().path / "checkpoints/batch-000000002/state").write_text("TWO")
        again = store(context, 2, "again")
    assert ScriptCheckpoints.of(only_run()).newest(pytest.fail).id == again


@pytest.mark.parametrize("storage", ["shared", "memory://shared"])
def test_the_scripts_own_storage_gets_a_copy_that_outlives_the_run(tmp_path, storage):
    with core.init(checkpoint_storage=storage) as context:
        storage_id = store(context, 1, "kept")
    Path("runs").rename("elsewhere")
    with core.init(checkpoint_storage=storage) as context:
        assert restore(context, storage_id) == "kept"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("c.train.report_training_metrics(1.5, {})", "a whole number, not 1.5"),
        ("c.train.report_training_metrics('1', {})", "a whole number, not '1'"),
        ("c.train.report_training_metrics(1, 0.5)", "a dict by name"),
        ("c.train.report_metrics('a.b', 1, {})", "without a dot"),
        ("c.train.report_validation_metrics(1, {'a': None})", "'a' is None"),
        ("c.train.report_validation_metrics(1, {'loss': [1]})", "not a number"),
        ("c.checkpoint.upload('runs')", "needs 'steps_completed'"),
        ("c.checkpoint.upload('absent', {'steps_completed': 1})", "absent is not a folder"),
        ("c.checkpoint.delete('../..')", "not a checkpoint of this run"),
        ("list(c.searcher.operations())", "must call op.report_completed"),
        ("core.DistributedContext.from_deepspeed()", "DeepSpeed"),
        ("core.init(distributed=core.DistributedContext(1, 2, 1, 2))", "started as rank 0 of 1"),
    ],
)
def test_a_wrong_call_is_named(call, words):
    errors = ValueError, TypeError, RuntimeError, OSError, HarnessError
    with pytest.raises(errors, match=words), core.init() as context:
        eval(call, {"c": context, "core": core})
    assert only_run().record()["state"] == "failed"


@given(st.dictionaries(st.text("abc"), st.integers()), st.integers(1, 3))
def test_metadata_that_ranks_share_out_is_whole_again(values, ranks):
    shares = [dict(list(values.items())[rank::ranks]) for rank in range(ranks)]
    by_rank = [{"all": [1], "nested": share} for share in shares]
    assert merged_metadata(by_rank) == {"all": [1], "nested": values}
