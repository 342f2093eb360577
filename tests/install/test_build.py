"""The steps around the compiler. `make test` has compiled Horovod before these run."""

import os
import tarfile
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.install import cuda, pip, source, wheel
from harness.install.toolchain import toolchain_problem

CUDA_13 = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_every_edit_applies_to_the_release_and_only_once(tmp_path):
    wheel.cache_folder().mkdir(parents=True, exist_ok=True)
    archive = source.fetch(wheel.cache_folder(), tmp_path / "log")
    edits = {*source.edits_for(nccl=False), *source.edits_for(nccl=True)}
    with tarfile.open(archive) as release:
        for file in {edit.file for edit in edits}:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_bytes(release.extractfile(f"horovod-0.28.1/{file}").read())

    source.apply(edits, tmp_path)
    for edit in edits:
        assert edit.new in (tmp_path / edit.file).read_text(encoding="utf-8")
        if edit.old not in edit.new:  # An insertion leaves its landmark in place.
            with pytest.raises(HarnessError, match="found it 0 times"):
                source.apply([edit], tmp_path)


def test_a_damaged_download_is_not_reused_and_no_index_points_to_the_flag(tmp_path, monkeypatch):
    (tmp_path / source.ARCHIVE).write_bytes(b"half a download")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "nothing"))
    with pytest.raises(HarnessError, match="--source FILE") as failure:
        source.fetch(tmp_path, tmp_path / "log")
    assert str(tmp_path / "log") in str(failure.value)
    assert "horovod==0.28.1" in (tmp_path / "log").read_text()


def test_a_compilers_error_is_not_pushed_off_the_line_by_its_path():
    line = f"{'/folder' * 50}/common/table.h:39:42: error: 'string' is not a member of 'std'"
    excerpt = pip._excerpt(["[ 59%] Building", line])
    assert excerpt == "  common/table.h:39:42: error: 'string' is not a member of 'std'"


def test_a_cached_wheel_serves_only_the_build_that_it_came_from(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    targets = [
        wheel.Target("2.14.1+cu130"),
        wheel.Target("2.14.1+cpu"),
        wheel.Target("2.14.1+cu130", cuda.Cuda(Path(), Path(), (90,))),
        wheel.Target("2.14.1+cu130", cuda.Cuda(Path(), Path(), (80,))),
    ]
    for target in targets:
        assert target.cached_wheel() is None
        target.folder.mkdir(parents=True)
        (target.folder / "horovod-0.28.1-cp311-cp311-linux_x86_64.whl").touch()
        assert target.cached_wheel().is_relative_to(tmp_path)


def test_horovod_variables_left_in_the_shell_do_not_change_the_build(monkeypatch):
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "MPI")
    monkeypatch.setenv("CXXFLAGS", "-pipe")
    environment = wheel.build_environment(jobs=3)
    assert "HOROVOD_GPU_OPERATIONS" not in environment
    assert environment["CXXFLAGS"].startswith("-pipe ")
    assert environment["MAKEFLAGS"] == "-j3"


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        ({90}, (90,)),
        ({80, 89}, (80, 89)),
        ({130}, (121,)),
        (set(), (75, 80, 90, 100, 110, 120)),
    ],
)
def test_kernels_are_compiled_for_what_each_gpu_can_run(gpus, chosen):
    assert cuda.choose_architectures(gpus, CUDA_13) == chosen


def test_a_gpu_older_than_nvcc_is_refused():
    with pytest.raises(cuda.NcclUnavailable, match="cannot compile for these GPUs"):
        cuda.choose_architectures({70, 90}, CUDA_13)


def test_the_toolkit_is_found_behind_a_script_and_must_match_torch(tmp_path, monkeypatch):
    answer = f"echo 'release 12.4, V12.4.131'; echo '#$ _HERE_={tmp_path}/real/bin'"
    program(tmp_path / "shim/bin/nvcc", answer)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "shim"))
    assert cuda.find_toolkit("12.8") == (tmp_path / "real").resolve()
    with pytest.raises(cuda.NcclUnavailable, match=r"CUDA 13\.0, but .*nvcc is release 12\.4"):
        cuda.find_toolkit("13.0")


def test_each_missing_tool_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert "apt-get install g++ make" in toolchain_problem()
    program(tmp_path / "dnf", "")
    assert "dnf install gcc-c++ make" in toolchain_problem()


def test_an_old_cmake_is_replaced_without_root(tmp_path, monkeypatch):
    program(tmp_path / "cmake", "echo cmake version 3.10.2")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "-m pip install cmake" in toolchain_problem()
