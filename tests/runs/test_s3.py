"""Checkpoints on a real S3 server on loopback."""

import logging

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from harness.errors import UsageError
from harness.runs import RunFolder
from harness.runs.checkpoints import CheckpointStore, load_weights, open_checkpoint
from harness.runs.storage import Storage
from tests.runs.helpers import make_config
from tests.runs.test_store import kept, save, value_of


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
    with pytest.MonkeyPatch.context() as patch:
        # With all of these given, the client has nothing to ask of any other address.
        patch.setitem(fsspec.config.conf, "s3", options)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        files.mkdir("bucket")
        yield files
    server.stop()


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
