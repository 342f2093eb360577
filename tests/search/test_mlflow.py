"""The MLflow callback, against MLflow itself on a store in a temporary folder."""

import socket
import threading
from pathlib import Path

import pytest

import harness
from harness.collectives import SingleProcess
from harness.errors import HarnessError, UsageError
from harness.runs import read_metrics
from tests.jobs import run_job
from tests.search.experiments import cue, line, run
from tests.search.trials import Illustrated


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # A database takes seconds to set up.


def assert_has_every_loss(client, tracked, folder):
    rows = list(read_metrics(folder / "metrics.jsonl"))
    for kind in "training", "validation":
        history = client.get_metric_history(tracked.info.run_id, f"{kind}/loss")
        expected = {row["batches"]: row["metrics"]["loss"] for row in rows if row["kind"] == kind}
        assert list(expected) == [4, 8, 12, 16]
        assert {point.step: point.value for point in history} == expected


def test_a_trial_is_one_mlflow_run_across_ranks_and_a_resume(tmp_path):
    from mlflow import MlflowClient

    uri = (tmp_path / "mlflow").as_uri()
    arguments = {"tracking_uri": uri, "tags": {"team": "vision"}}
    experiment = line(
        entrypoint="tests.search.trials:Illustrated",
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
    assert_has_every_loss(client, tracked, tmp_path / "run")

    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    artifacts = Path(client.download_artifacts(tracked.info.run_id, ""))
    assert len(media := contents(tmp_path / "run" / "media")) == 8
    assert contents(artifacts / "media") == media
    assert list(contents(artifacts / "matrices").values()) == [b"1.0,0.0\n0.0,1.0\n"] * 4


@pytest.mark.long
def test_artifacts_that_cannot_be_stored_are_told_once_and_hold_up_no_metric(tmp_path):
    from mlflow import MlflowClient

    (not_a_folder := tmp_path / "file").touch()
    client = MlflowClient(uri := (tmp_path / "mlflow").as_uri())
    experiments = [client.create_experiment("line", not_a_folder.as_uri())]
    tracker = {"callback": "mlflow", "args": {"tracking_uri": uri}}
    experiment = line(callbacks={"tracker": tracker}, min_validation_period={"batches": 4})
    (notice,) = run_job(SingleProcess(), Illustrated, experiment, tmp_path / "run").notices
    assert "MLflow cannot store this trial's artifacts: Not a directory" in notice
    assert_has_every_loss(client, *client.search_runs(experiments), tmp_path / "run")


def test_an_outage_is_told_once_and_a_resumed_trial_sends_what_it_missed(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", store := (tmp_path / "mlflow").as_uri())
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", store)
    from mlflow import MlflowClient
    from mlflow.server import app
    from werkzeug.serving import make_server

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        arguments = {"tracking_uri": "http://{}:{}".format(*port.getsockname())}
        experiment = line(
            hyperparameters={"..a//b/": 1},
            callbacks={"tracker": {"callback": "mlflow", "args": arguments}},
            min_validation_period={"batches": 4},
            data=cue(tmp_path, "preempt", batch=9),
        )
        assert harness.run(experiment, output=tmp_path / "run").state == "interrupted"
        assert capsys.readouterr().out.count("Cannot write to MLflow: Connection refused.") == 1

        port.listen()
        server = make_server("127.0.0.1", 0, app, fd=port.fileno())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            MlflowClient(**arguments).search_experiments()  # Its first answer is slow.
            harness.run(experiment, output=tmp_path / "run", resume=True)
        finally:
            server.shutdown()
    assert "MLflow" not in capsys.readouterr().out
    client = MlflowClient(store)
    (tracked,) = client.search_runs([client.get_experiment_by_name("line").experiment_id])
    assert (tracked.info.status, tracked.data.params["_a/_/b/_"]) == ("FINISHED", "1")
    assert_has_every_loss(client, tracked, tmp_path / "run")


@pytest.mark.slow
def test_an_address_that_mlflow_refuses_is_an_error_before_training(tmp_path):
    tracker = {"callback": "mlflow", "args": {"tracking_uri": "nope://x"}}
    with pytest.raises(HarnessError, match=r"MLflow cannot record this trial.*nope://x") as raised:
        run(line(callbacks={"tracker": tracker}), tmp_path / "run")
    assert raised.value.exit_code == UsageError.exit_code
