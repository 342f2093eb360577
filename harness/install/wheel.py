"""Compiles Horovod into a wheel, keeps the wheel for other environments, and installs it."""

import hashlib
import importlib
import os
import platform
import re
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.errors import HarnessError, UsageError
from harness.install import source
from harness.install.cuda import Cuda
from harness.install.pip import run_pip
from harness.install.toolchain import find_cmake
from harness.launch.placement import usable_cores

OnProgress = Callable[[str, int | None], None]
"""Told the current step, and how many percent of it are done where that is known."""

_MEMORY_PER_JOB = 2 * 1024**3
_FORGOTTEN_HEADERS = "-include cstdint -include stdexcept -include string"
_MAKE_PROGRESS = re.compile(r"\s*\[\s*(\d+)%\]")


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches.absolute() / "trial-harness" / "horovod"


@dataclass(frozen=True)
class Target:
    """What a wheel is built for, beside this Python. Gloo is always built in."""

    torch: str
    cuda: Cuda | None = None

    @property
    def folder(self) -> Path:
        """Its place in the cache. Machines that share a home folder may differ in any part."""
        python = f"{sysconfig.get_config_var('SOABI')}-{''.join(platform.libc_ver())}"
        kind = "gloo"
        if self.cuda:
            kind = "-".join(["nccl", *map(str, self.cuda.architectures)])
        recipe = repr((source.SHA256, source.edits_for(nccl=self.cuda is not None)))
        variant = f"{kind}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
        return cache_folder() / f"torch-{self.torch}" / python / variant

    def cached_wheel(self) -> Path | None:
        return next(self.folder.glob("horovod-*.whl"), None)


def build_wheel(
    target: Target, archive: Path | None, jobs: int | None, on_progress: OnProgress
) -> Path:
    """Builds from `archive`, or from the package index if that is None, into the cache."""
    log = _start_log(target.folder / "build.log")
    # Not under /tmp: the extension keeps the folders it was linked in on its library path.
    with tempfile.TemporaryDirectory(prefix="building-", dir=target.folder) as name:
        scratch = Path(name)
        if archive is None:
            on_progress(f"Fetching {source.ARCHIVE}", None)
            archive = source.fetch(cache_folder(), log)
        on_progress("Configuring", None)
        tree = source.unpack(archive, scratch)
        source.apply(source.edits_for(nccl=target.cuda is not None), tree)

        def follow_make(line: str) -> None:
            if percent := _MAKE_PROGRESS.match(line):
                on_progress("Compiling", int(percent[1]))

        options = ["--verbose", "--no-deps", "--no-index", "--no-build-isolation"]
        run_pip(
            ["wheel", *options, "--wheel-dir", scratch, tree],
            log=log,
            failure=f"Horovod did not compile against torch {target.torch}.",
            env=build_environment(jobs) | (target.cuda.prepare(scratch) if target.cuda else {}),
            on_line=follow_make,
        )
        (wheel,) = scratch.glob("horovod-*.whl")
        if not _has_extension(wheel):
            raise HarnessError(f"Horovod's build left out its torch extension. See {log}.")
        # A rename, so that an interrupted or concurrent build never leaves half a wheel.
        return wheel.replace(target.folder / wheel.name)


def install_wheel(wheel: Path) -> None:
    """Installs into the running Python's environment, in place of any Horovod there."""
    run_pip(
        ["install", "--no-deps", "--no-index", "--force-reinstall", wheel],
        log=_start_log(wheel.parent / "install.log"),
        failure=f"Could not install {wheel}. If it is damaged, pass --rebuild.",
    )
    importlib.invalidate_caches()


def build_environment(jobs: int | None) -> dict[str, str]:
    # A HOROVOD_ variable left in the shell would put another build under the same cache key.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HOROVOD_")}
    return inherited | {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_CMAKE": find_cmake() or "cmake",
        "CMAKE_GENERATOR": "Unix Makefiles",
        "MAKEFLAGS": f"-j{jobs or _affordable_jobs()}",
        # cmake 4 refuses the old minimum that the vendored libraries ask for.
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # From g++ 13 on, other standard headers no longer bring these in.
        "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} {_FORGOTTEN_HEADERS}".strip(),
    }


def _has_extension(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(name.startswith("horovod/torch/mpi_lib_v2.") for name in archive.namelist())


def _affordable_jobs() -> int:
    return max(1, min(usable_cores(), psutil.virtual_memory().available // _MEMORY_PER_JOB))


def _start_log(log: Path) -> Path:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")
    except OSError as error:
        raise UsageError(
            f"Cannot write to {log.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return log
