import pytest

from harness.collectives.horovod_status import horovod_status
from harness.install import doctor
from harness.install.source import SHA256

WITHOUT_A_COMPILER = {"CXX": "/no/such/compiler"}


def test_a_source_that_is_not_the_release_is_refused_before_any_work(harness, tmp_path):
    (tmp_path / "[bold]other.tar.gz").write_bytes(b"something else")
    result = harness("install-horovod", "--source", tmp_path / "[bold]other.tar.gz")
    assert result.returncode == 2
    assert "[bold]other.tar.gz" in result.stdout and SHA256 in result.stdout
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("flags", "status"), [([], 2), (["--if-possible"], 0)])
def test_a_missing_compiler_is_one_line_with_the_remedy(harness, stale_horovod, flags, status):
    variables = WITHOUT_A_COMPILER | {"PYTHONPATH": str(stale_horovod.parent)}
    result = harness("install-horovod", "--no-nccl", *flags, **variables)
    assert result.returncode == status
    (line,) = result.stdout.splitlines()
    assert "needs a C++20 compiler" in line and " install g" in line


def test_a_horovod_that_fits_is_kept_and_proved(harness):
    flag = "--nccl" if horovod_status().nccl else "--no-nccl"
    result = harness("install-horovod", flag, **WITHOUT_A_COMPILER)
    assert result.returncode == 0, result.stdout
    assert "already installed" in result.stdout
    assert "an allreduce over two ranks gave the right sum" in result.stdout


def test_doctor_names_a_stale_horovod_and_still_tries_torch(harness, stale_horovod):
    result = harness("doctor", PYTHONPATH=str(stale_horovod.parent))
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert any(line.startswith("problem Horovod") and "torch 2.0.1" in line for line in lines)
    assert any(line.startswith("ok torch.distributed on CPU") for line in lines)


def test_doctor_names_a_dependency_that_is_too_old(tmp_path, monkeypatch):
    (tmp_path / "fastai-1.0.61.dist-info").mkdir()
    (tmp_path / "fastai-1.0.61.dist-info/METADATA").write_text("Name: fastai\nVersion: 1.0.61\n")
    monkeypatch.syspath_prepend(tmp_path)
    diagnosis = next(doctor.examine_packages())
    assert diagnosis.verdict == "problem"
    assert "pip install 'fastai>=" in diagnosis.detail
