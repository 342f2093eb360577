"""`auto` explains itself, and `horovod` never falls back."""

import json
import sys

import pytest

from harness.collectives.choice import choose_backend
from harness.collectives.horovod_status import horovod_status
from harness.errors import UsageError
from harness.launch.ranks import Placement, launch


@pytest.fixture
def stale_horovod(tmp_path, monkeypatch):
    """What an upgrade of torch leaves behind. Ranks see it too, as they get this `sys.path`."""
    package = tmp_path / "horovod"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "metadata.json").write_text(json.dumps({"pytorch": "1.13.0"}))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "horovod", raising=False)


def test_auto_takes_horovod():
    results = launch(lambda c, _: (c.name, c.notice), Placement(2, device="cpu"))
    assert results == [("horovod", None)] * 2


def test_auto_says_why_it_passes_over_an_installed_horovod(stale_horovod):
    backend, notice = choose_backend("auto", on_gpu=False)
    assert backend == "torch"
    assert "built for torch 1.13.0" in notice


def test_horovod_by_name_never_falls_back(stale_horovod):
    with pytest.raises(UsageError, match=r"distributed\.backend is horovod.*install-horovod"):
        launch(lambda c, _: c.name, Placement(2, "horovod"))


def test_gpus_get_horovod_only_if_it_has_nccl():
    backend, notice = choose_backend("auto", on_gpu=True)
    if horovod_status().nccl:
        assert (backend, notice) == ("horovod", None)
    else:
        assert backend == "torch"
        assert "without NCCL" in notice
