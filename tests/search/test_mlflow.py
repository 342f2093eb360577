"""The MLflow callback, against MLflow itself on a store in a temporary folder."""

import pytest

from harness.errors import HarnessError
from harness.runs import read_metrics
from tests.search.experiments import cue, line, run


def test_a_trial_is_one_mlflow_run_across_ranks_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # A database takes seconds to set up.
    from mlflow import MlflowClient

    uri = (tmp_path / "mlflow").as_uri()
    arguments = {"tracking_uri": uri, "tags": {"team": "vision"}}
    experiment = line(
        hyperparameters={"model": {"depth@top": 2}},
        callbacks={"tracker": {"callback": "mlflow", "args": arguments}},
        min_validation_period={"batches": 4},
        data=cue(tmp_path, "raise", batch=10),
    )
    with pytest.raises(HarnessError, match="a passing fault"):
        run(experiment, tmp_path / "run")
    client = MlflowClient(uri)
    experiments = [client.get_experiment_by_name("line").experiment_id]
    assert [each.info.status for each in client.search_runs(experiments)] == ["FAILED"]

    run(experiment, tmp_path / "run", resume=True, overrides=["resources.slots_per_trial=2"])
    (tracked,) = client.search_runs(experiments)
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params == {"global_batch_size": "8", "lr": "0.05", "model.depth_top": "2"}
    assert tracked.data.tags["team"] == "vision"
    rows = list(read_metrics(tmp_path / "run" / "metrics.jsonl"))
    for kind in "training", "validation":
        history = client.get_metric_history(tracked.info.run_id, f"{kind}/loss")
        expected = {row["batches"]: row["metrics"]["loss"] for row in rows if row["kind"] == kind}
        assert list(expected) == [4, 8, 12, 16]
        assert {point.step: point.value for point in history} == expected
