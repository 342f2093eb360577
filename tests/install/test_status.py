import subprocess
import sys

import pytest

from harness.collectives.horovod_status import horovod_status, torch_version


@pytest.fixture
def found_first(monkeypatch, horovod_copy):
    monkeypatch.delitem(sys.modules, "horovod", raising=False)
    monkeypatch.syspath_prepend(horovod_copy.parent)
    return horovod_copy


def test_status_agrees_with_horovod_itself():
    import horovod.torch as hvd
    import torch

    status = horovod_status()
    assert (status.installed, status.usable, status.problem) == (True, True, None)
    assert status.nccl == bool(hvd.nccl_built())
    assert torch_version() == torch.__version__


def test_asking_imports_neither_torch_nor_horovod():
    code = (
        "import sys; from harness.install import installer;"
        "installer.horovod_status(); print({'torch', 'horovod'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_horovod_for_another_torch_names_both_versions(found_first, stale_horovod):
    status = horovod_status()
    assert status.installed and not status.usable
    assert f"built for torch 2.0.1, but torch {torch_version()} is installed" in status.problem
    assert "harness install-horovod" in status.problem


@pytest.mark.parametrize(
    ("file", "content", "fault"),
    [
        ("metadata.json", b'{"tensorflow": "2.12.0"}', "without PyTorch support"),
        ("metadata.json", b"{", "without PyTorch support"),
        ("torch/mpi_lib_v2*.so", b"", "no compiled extension"),
        ("torch/mpi_lib_v2*.so", b"\x7fELF", "without Gloo"),
    ],
)
def test_an_incomplete_horovod_is_not_usable(found_first, file, content, fault):
    next(found_first.glob(file)).write_bytes(content)
    assert fault in horovod_status().problem


def test_a_folder_that_is_merely_named_horovod_is_not_an_install(monkeypatch, tmp_path):
    (tmp_path / "horovod").mkdir()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "horovod", raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        status = horovod_status()
    assert not status.installed and not status.usable
    assert "harness install-horovod" in status.problem
