"""Horovod's source release: fetching it, checking it, and the edits that it needs."""

import hashlib
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from harness.errors import HarnessError, UsageError
from harness.install.pip import run_pip

VERSION = "0.28.1"
ARCHIVE = f"horovod-{VERSION}.tar.gz"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


class Edit(NamedTuple):
    """Text to replace in one file of the release, where it must occur exactly once."""

    file: str
    old: str
    new: str


_EDITS = (
    # Before C++17, Gloo's `Store::kDefaultTimeout` has no definition to link to.
    Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
    # torch's headers are C++20.
    Edit("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    # Read as a pattern, a path with a `+` in it sends the extension to the wrong folder.
    Edit(
        "cmake/Utilities.cmake",
        'REGEX REPLACE "${PROJECT_SOURCE_DIR}(/)?"',
        'REPLACE "${PROJECT_SOURCE_DIR}/"',
    ),
    # Debugging information costs build time and size.
    Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
    # Nothing uses cffi, and setuptools would go to an index for it in the middle of the build.
    Edit("setup.py", "require_list.append('cffi>=1.4.0')", "pass"),
    # Process sets forget HOROVOD_GLOO_IFACE, and listen on the host name's address instead.
    Edit(
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "assert(global_context.IsEnabled()); gloo_iface_ = global_context.gloo_iface_;",
    ),
)
# Horovod's thread looks for work once a cycle: a short one steals time from training, a long one
# delays every message. With HOROVOD_IDLE_TIME set, it sleeps for that many milliseconds or until
# there is work. Without it, nothing changes.
_WAKE_ON_REQUEST = (
    Edit(
        "horovod/common/tensor_queue.h",
        "#include <iostream>",
        "#include <chrono>\n#include <condition_variable>\n#include <iostream>",
    ),
    Edit(
        "horovod/common/tensor_queue.h",
        "protected:",
        """void AwaitRequest(long milliseconds) {
          std::unique_lock<std::mutex> lock(mutex_);
          requested_.wait_for(lock, std::chrono::milliseconds(milliseconds),
                              [this] { return !tensor_table_.empty(); });
        }
        protected: std::condition_variable requested_;""",
    ),
    *(
        Edit("horovod/common/tensor_queue.cc", enqueue, f"{enqueue} requested_.notify_one();")
        for enqueue in ("std::move(e));", "std::move(entries[i]));")
    ),
    Edit(
        "horovod/common/operations.cc",
        "if (sleep_duration > std::chrono::steady_clock::duration::zero()) {",
        """static const int idle_time = GetIntEnvOrDefault("HOROVOD_IDLE_TIME", 0);
        if (idle_time > 0) {
          state.process_set_table.Get(0).tensor_queue.AwaitRequest(idle_time);
        } else if (sleep_duration > std::chrono::steady_clock::duration::zero()) {""",
    ),
)
# A CUDA build of torch and any nvcc would otherwise pull CUDA in.
_WITHOUT_CUDA = Edit(
    "cmake/Modules/FindPytorch.cmake",
    'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
    "set(Pytorch_CUDA FALSE)",
)
_WITH_CUDA = (
    # CUDA 13 has dropped C++11.
    Edit(
        "horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 17"
    ),
    # The kernels are compiled a second time, for a C++ ABI that today's torch does not use.
    Edit(
        "horovod/common/ops/cuda/CMakeLists.txt",
        "add_library(compatible_horovod_cuda_kernels ",
        "add_library(compatible_horovod_cuda_kernels EXCLUDE_FROM_ALL ",
    ),
    # A driver installs only the versioned name.
    Edit("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
)


def edits_for(nccl: bool) -> tuple[Edit, ...]:
    return (*_EDITS, *_WAKE_ON_REQUEST, *(_WITH_CUDA if nccl else [_WITHOUT_CUDA]))


def fetch(cache: Path, log: Path) -> Path:
    """The release in `cache`, downloaded from the user's package index unless it is there."""
    archive = cache / ARCHIVE
    if archive.is_file() and _digest(archive) == SHA256:
        return archive
    with tempfile.TemporaryDirectory(prefix="fetching-", dir=cache) as folder:
        # pip runs the archive's setup.py to read its name, so pip must check the hash first.
        requirement = Path(folder, "requirement.txt")
        requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        options = ["--no-deps", "--no-build-isolation", "--no-binary", ":all:"]
        run_pip(
            ["download", *options, "--dest", folder, "--requirement", requirement],
            log=log,
            failure=f"Could not fetch {ARCHIVE}. Where no package index can be reached, copy "
            "that file from PyPI and run `harness install-horovod --source FILE`.",
        )
        return Path(folder, ARCHIVE).replace(archive)


def verify(archive: Path) -> None:
    """Refuses any file but the release."""
    try:
        digest = _digest(archive)
    except OSError as error:
        raise UsageError(
            f"Cannot read {archive}: {error.strerror}. Give the path of {ARCHIVE}."
        ) from None
    if digest != SHA256:
        raise UsageError(
            f"{archive} is not Horovod's {VERSION} release: its SHA-256 is {digest}, "
            f"not {SHA256}. Fetch {ARCHIVE} from PyPI again."
        )


def unpack(archive: Path, folder: Path) -> Path:
    """Returns the source tree, as released."""
    verify(archive)
    with tarfile.open(archive) as release:
        # The hash vouches for the members; the filter is for Pythons that warn without one.
        release.extraction_filter = getattr(tarfile, "data_filter", None)
        release.extractall(folder)
    return folder / f"horovod-{VERSION}"


def apply(edits: Iterable[Edit], tree: Path) -> None:
    for edit in edits:
        path = tree / edit.file
        text = path.read_text(encoding="utf-8")
        if text.count(edit.old) != 1:
            raise HarnessError(
                f"Expected `{edit.old}` once in {path}, but found it {text.count(edit.old)} times."
            )
        path.write_text(text.replace(edit.old, edit.new), encoding="utf-8")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
