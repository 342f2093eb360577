"""What becomes of a checkpoint: continued, passed over, loaded, evaluated, started from."""

import logging
import random
import shutil
import threading
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch

import harness
from harness.collectives import SingleProcess
from harness.config import load
from harness.errors import UsageError
from harness.job import Job
from harness.runs.checkpoints import open_checkpoint
from harness.training.offline import evaluate
from tests.jobs import ROOT, assert_same_weights
from tests.training.trials import (
    Augmented,
    Simple,
    batches_of,
    settings,
    timeless,
    train_here,
    until,
)


def test_a_finished_run_does_nothing(tmp_path):
    first = train_here(Simple, settings(5), tmp_path)
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("checkpoints/*/*")}
    again = train_here(Simple, settings(5), tmp_path)
    assert (again.outcome, again.rows) == (first.outcome, first.rows)
    assert stored == {path: path.stat().st_mtime_ns for path in tmp_path.glob("checkpoints/*/*")}


def test_a_larger_length_continues(tmp_path):
    train_here(Simple, settings(6, frequency=3), tmp_path)
    longer = train_here(Simple, settings(13, frequency=3), tmp_path)
    assert batches_of("validation", longer) == [6, 13]
    assert_same_weights([longer], train_here(Simple, settings(13, frequency=3)).found, 0)


def test_a_length_already_passed_ends_the_run_where_it_is(tmp_path):
    train_here(*until(6, Simple, settings(), tmp_path))
    rows = train_here(Simple, settings(3), tmp_path).rows
    assert [row[:3] for row in timeless(rows)] == [("training", 6, 1), ("validation", 6, 1)]


def test_the_initial_validation_is_not_repeated(tmp_path):
    config = settings(4, perform_initial_validation=True)
    train_here(*until(3, Simple, config, tmp_path, overshoot=-1))
    assert open_checkpoint(tmp_path).batches == 0
    resumed, whole = train_here(Simple, config, tmp_path), train_here(Simple, config)
    assert timeless(resumed.rows) == timeless(whole.rows)


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path):
    config = settings(frequency=3, scheduling_unit=1)
    train_here(*until(4, Simple, config, tmp_path, overshoot=5))
    victim = tmp_path / "checkpoints/batch-000000008/optimizers.safetensors"
    victim.write_bytes(victim.read_bytes()[:-8] + bytes(8))
    resumed, whole = train_here(Simple, config, tmp_path), train_here(Simple, config)
    (notice,) = resumed.notices
    assert all(words in notice for words in (victim.parent.name, victim.name, "at batch 4"))
    assert_same_weights([resumed], whole.found, 0)
    assert timeless(resumed.rows) == timeless(whole.rows)


class Wider(Simple):
    def make_model(self):
        return torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))


class Tempered(Simple):
    """Has a parameter outside its model, and a number in its own state."""

    def __init__(self, context):
        self.context, self.data, self.answer = context, Augmented(), None
        self.model = context.wrap_model(self.make_model())
        self.temperature = torch.ones((), dtype=torch.float64, requires_grad=True)
        parameters = [*self.model.parameters(), self.temperature]
        self.optimizer = context.build_optimizer("main", parameters)

    def loss(self, batch):
        return super().loss(batch) * self.temperature.exp()

    def state_dict(self):
        return {"answer": 42}

    def load_state_dict(self, state):
        self.answer = state["answer"]


@pytest.mark.parametrize(
    ("first", "second", "optimizer", "words"),
    [
        (Simple, Wider, {}, "does not fit model 0"),
        (Tempered, Simple, {}, "which this trial lacks"),
        (Simple, Simple, {"groups": [{"match": "0"}]}, "does not fit this optimizer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(
    tmp_path, first, second, optimizer, words
):
    train_here(first, settings(2), tmp_path)
    rows = (tmp_path / "metrics.jsonl").read_text()
    assert words in train_here(second, settings(4, optimizer), tmp_path)
    assert (open_checkpoint(tmp_path).batches, (tmp_path / "metrics.jsonl").read_text()) == (
        2,
        rows,
    )


@pytest.mark.parametrize("wrappers", [[], [{"ema": {"decay": 0.5}}]])
def test_a_loaded_trial_has_the_weights_that_were_validated(tmp_path, wrappers):
    config = settings(5, {"wrappers": wrappers}, entrypoint=f"{__name__}:Tempered")
    metrics = train_here(Tempered, config, tmp_path).outcome.metrics
    generators = random.getstate(), torch.get_rng_state().tolist()
    trial, data = harness.load_trial(tmp_path), Augmented(noise=0)
    assert generators == (random.getstate(), torch.get_rng_state().tolist())
    assert (type(trial), trial.answer, trial.model.training) == (Tempered, 42, False)
    assert trial.loss((data.x, data.y)).item() == pytest.approx(metrics["loss"], abs=1e-12)

    job = Job(load(config, project=ROOT).config, ROOT, tmp_path, 0)
    assert evaluate(job, open_checkpoint(tmp_path), SingleProcess()) == metrics


def test_load_trial_tells_projects_apart_and_says_what_it_lacks(tmp_path):
    run = tmp_path / "run"
    train_here(Simple, settings(1), tmp_path / "nameless")
    with pytest.raises(UsageError, match="trial=MyTrial"):
        harness.load_trial(tmp_path / "nameless")
    assert type(harness.load_trial(tmp_path / "nameless", trial=Simple)) is Simple

    train_here(Simple, settings(1, entrypoint="namesake:Mine"), run)
    for project in (tmp_path / "a", tmp_path / "b"):
        project.mkdir()
        source = f"from {__name__} import Simple\nclass Mine(Simple): home = {project.name!r}"
        (project / "namesake.py").write_text(source)
        assert harness.load_trial(run, project=project).home == project.name
    with pytest.raises(UsageError, match="project="):
        harness.load_trial(run, project=tmp_path / "gone")


def test_a_new_run_starts_from_anothers_weights_and_resumes_without_them(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "new"
    trained = train_here(Simple, settings(5), source).outcome.metrics
    config = partial(settings, initial_weights=str(source), perform_initial_validation=True)
    assert "does not fit model 0" in train_here(Wider, config(2))
    rows = train_here(Simple, config(2), folder).rows
    assert (rows[0]["batches"], rows[0]["metrics"]) == (0, trained)
    shutil.rmtree(source)
    assert train_here(Simple, config(3), folder).outcome.batches == 3


class FlakyS3:
    """moto's S3 server, which fails the first upload of a model."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.app = DomainDispatcherApplication(create_backend_app)
        self.has_failed = False
        self.retried = threading.Event()

    def __call__(self, request, respond):
        is_model = Path(request["PATH_INFO"]).name == "models.safetensors"
        if is_model and request["REQUEST_METHOD"] == "PUT":
            if not self.has_failed:
                self.has_failed = True
                request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
                respond("500 Internal Server Error", [("Content-Length", "0")])
                return []
            self.retried.set()
        return self.app(request, respond)


@pytest.mark.parametrize("retry_mode", ["legacy", "standard"])
def test_retries_of_an_upload_leave_pythons_random_alone(monkeypatch, retry_mode):
    from werkzeug.serving import make_server

    class Drawing(Simple):
        draws = []  # noqa: RUF012

        def train_batch(self, batch, epoch_idx, batch_idx):
            assert batch_idx < 2 or flaky.retried.wait(60)
            self.draws.append(random.random())
            return super().train_batch(batch, epoch_idx, batch_idx)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, flaky := FlakyS3(), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    # With all of these given, the client has nothing to ask of any other address.
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{server.port}"}
    options["config_kwargs"] = {"retries": {"mode": retry_mode}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        fsspec.filesystem("s3").mkdir(f"retries-{retry_mode}")
        config = settings(4, checkpoint_storage=f"s3://retries-{retry_mode}")
        assert train_here(*until(2, Drawing, config, None)) == "began at 0"
    finally:
        server.shutdown()
    undisturbed = random.Random(0)
    assert Drawing.draws == [undisturbed.random() for _ in range(3)]
