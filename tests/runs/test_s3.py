"""Checkpoints on a real S3 server on loopback."""

import logging
import os
import random
import shutil
import signal
import threading
import time
from contextlib import suppress

import fsspec
import psutil
import pytest
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from harness.errors import HarnessError, UsageError
from harness.runs import RunFolder
from harness.runs.checkpoints import CheckpointStore, load_weights, open_checkpoint
from harness.runs.storage import Storage
from tests.runs.helpers import exit_code, fork, make_config
from tests.runs.test_store import kept, save, value_of


class Server:
    """moto's S3, whose reply to a request may be replaced by `interfere`."""

    app = DomainDispatcherApplication(create_backend_app)

    @staticmethod
    def interfere(request):
        return None

    def __call__(self, environ, start_response):
        return (self.interfere(Request(environ)) or self.app)(environ, start_response)


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Server(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{server.port}"}
    with pytest.MonkeyPatch.context() as patch:
        # With all of these given, the client has nothing to ask of any other address.
        patch.setitem(fsspec.config.conf, "s3", options)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        files.mkdir("bucket")
        yield files
    server.shutdown()


def interfere(monkeypatch, function):
    monkeypatch.setattr(Server, "interfere", staticmethod(function))


def storage_process(parent=None):
    children = psutil.Process(parent).children()
    [process] = [each for each in children if "harness.runs.remote" in " ".join(each.cmdline())]
    return process


def run_on(url, path):
    folder = RunFolder(path)
    folder.create(make_config(checkpoint_storage=url), path.parent, seed=0)
    return folder


def test_runs_share_a_url_and_keep_their_own_checkpoints(s3, tmp_path):
    first, second = (run_on("s3://bucket/shared/", tmp_path / name) for name in "ab")
    store = first.checkpoints()
    for batches, metric in enumerate([0.1, 0.3, 0.2, 0.4], 1):
        location = save(store, batches, metric)
    save(second.checkpoints(), 1, value=100)
    assert kept(store) == [1, 3, 4]
    assert location == f"s3://bucket/shared/{first.record()['id']}/batch-000000004"
    assert value_of(open_checkpoint(location)) == 4
    assert value_of(open_checkpoint(first.path, best=True)) == 1
    assert load_weights(second.path)[0]["weight"].tolist() == [100] * 4


def test_a_copy_of_a_run_gets_copies_of_its_checkpoints(s3, tmp_path):
    original = run_on("s3://bucket/copies", tmp_path / "a")
    original.update(checkpoint=save(original.checkpoints(), 1))
    copy = run_on("s3://bucket/copies", shutil.copytree(original.path, tmp_path / "b"))
    assert value_of(open_checkpoint(copy.path)) == 1
    for batches in (2, 3):
        save(copy.checkpoints(), batches)
    assert (kept(original.checkpoints()), kept(copy.checkpoints())) == ([1], [2, 3])


def test_frozen_weights_are_copied_within_the_store_unless_they_were_harmed(s3, monkeypatch):
    def note(request):
        if "frozen-" in request.path and request.method in ("PUT", "GET"):
            calls.append("copy" if "x-amz-copy-source" in request.headers else request.method)

    store, calls, frozen = CheckpointStore("s3://bucket/frozen"), [], [torch.rand(100)]
    interfere(monkeypatch, note)
    for batches in 1, 2, 3:
        location = save(store, batches, frozen=frozen)
    assert calls == ["PUT", "copy", "copy"]
    [file] = s3.glob(f"{location}/frozen-*")
    s3.pipe_file(file, s3.cat_file(file)[:-1] + b"\xff")
    assert value_of(CheckpointStore(store.location).latest(lambda message: None)) == 2
    save(store, 4, frozen=frozen)
    assert calls.count("PUT") == 2  # with the harm
    assert store.latest(pytest.fail).load("models")[0][0].equal(frozen[0])


def test_a_write_cut_short_is_not_seen_and_damage_is(s3, tmp_path, monkeypatch):
    def die(*_):
        raise SystemExit  # Passes every handler that would tidy up.

    folder = run_on("s3://bucket/faults", tmp_path / "run")
    store = folder.checkpoints()
    save(store, 1)
    for batches in (1, 2):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Storage, "publish", die)
            save(store, batches, value=20)
        assert value_of(folder.checkpoints().latest(pytest.fail)) == 1
    assert kept(store) == [1, 2]
    newest, messages = save(store, 3), []
    assert len(s3.find(store.location)) == 10
    s3.pipe_file(f"{newest}/models.safetensors", b"overwritten")
    assert value_of(store.latest(messages.append)) == 1
    assert newest in messages[0]


def test_brackets_in_a_url_are_not_a_pattern(s3):
    bystander, store = (CheckpointStore(f"s3://bucket/{name}") for name in ("run1", "run[1]"))
    save(bystander, 1)
    for batches in (1, 2, 3):
        save(store, batches)
    assert (kept(bystander), kept(store)) == ([1], [2, 3])
    assert value_of(bystander.latest(pytest.fail)) == 1


def test_a_missing_bucket_is_refused_before_the_run_starts(s3, tmp_path):
    with pytest.raises(UsageError, match="Cannot write to checkpoint_storage s3://mistyped/runs"):
        run_on("s3://mistyped/runs", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert s3.ls("") == ["bucket"]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_of_weights_is_read_from_a_bucket(s3, tmp_path, zipped):
    torch.save({"weight": torch.ones(2)}, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    s3.put_file(tmp_path / "w.pt", "bucket/w.pt")
    assert load_weights("s3://bucket/w.pt")[0]["weight"].tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_retries_leave_the_global_random_alone(s3, monkeypatch, mode):
    failed = set()

    def fail_once_for_each_method(request):
        if request.method not in failed and request.method in ("GET", "PUT"):
            failed.add(request.method)
            return Response("<Error><Code>InternalError</Code></Error>", 500)

    options = fsspec.config.conf["s3"] | {"config_kwargs": {"retries": {"mode": mode}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    interfere(monkeypatch, fail_once_for_each_method)
    before = random.getstate()
    store = CheckpointStore(f"s3://bucket/{mode}")
    save(store, 1)
    assert value_of(store.latest(pytest.fail)) == 1
    assert failed == {"GET", "PUT"}
    assert random.getstate() == before
    assert not any("libtorch" in each.path for each in storage_process().memory_maps())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_write_outlives_a_signal_to_the_whole_job(s3, monkeypatch, number):
    interfere(monkeypatch, lambda request: storage_process().send_signal(number))
    assert value_of(open_checkpoint(save(CheckpointStore(f"s3://bucket/{number}"), 1))) == 1


def test_the_death_of_the_storage_process_is_an_error_and_costs_no_checkpoint(s3, monkeypatch):
    store = CheckpointStore("s3://bucket/death")
    save(store, 1)
    with monkeypatch.context() as patch, pytest.raises(HarnessError, match="storage has died"):
        interfere(patch, lambda request: request.method == "PUT" and storage_process().kill())
        save(store, 2)
    assert value_of(store.latest(pytest.fail)) == 1
    assert value_of(open_checkpoint(save(store, 2))) == 2


def test_the_storage_process_ends_with_a_run_that_is_killed_during_a_request(s3, monkeypatch):
    store = CheckpointStore("s3://bucket/killed")
    asked, released = threading.Event(), threading.Event()

    def hang(request):
        asked.set()
        released.wait(60)

    interfere(monkeypatch, hang)
    run = fork(lambda: save(store, 1))
    assert asked.wait(60)
    process = storage_process(run)
    os.kill(run, signal.SIGKILL)
    exit_code(run)
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    released.set()
