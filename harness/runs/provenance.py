"""The code, packages and machine that a run used.

Each is gathered once per process, because a search creates hundreds of folders.
"""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import psutil
from packaging.utils import canonicalize_name

from harness.system import output_of

MAX_DIFF_BYTES = 5_000_000
MAX_UNTRACKED_FILES = 100


def provenance(project: Path) -> dict[str, Any]:
    return {
        "command": sys.argv,
        "python": platform.python_version(),
        "git": _git_state(project),
        "hardware": _hardware(),
        "packages": _packages(),
    }


@cache
def git_diff(project: Path) -> bytes:
    """Uncommitted changes to tracked files, as a patch for `git apply`."""
    plain = ["--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"]
    diff = _git(project, "diff", *plain, "HEAD", "--")
    if len(diff) > MAX_DIFF_BYTES:
        return diff[:MAX_DIFF_BYTES] + f"\n[cut off: the diff has {len(diff)} bytes]\n".encode()
    return diff


@cache
def _git_state(project: Path) -> dict[str, Any] | None:
    head = _lines(_git(project, "rev-parse", "HEAD", "--abbrev-ref", "HEAD"))
    if len(head) != 2:
        return None
    untracked = _lines(_git(project, "ls-files", "--others", "--exclude-standard", "--directory"))
    diff = git_diff(project)
    return {
        "commit": head[0],
        "branch": head[1],
        "dirty": bool(diff),
        "diff_sha256": hashlib.sha256(diff).hexdigest() if diff else None,
        "untracked": untracked[:MAX_UNTRACKED_FILES],
    }


@cache
def _hardware() -> dict[str, Any]:
    query = "--query-gpu=name,memory.total,driver_version"
    gpus = output_of("nvidia-smi", query, "--format=csv", timeout=20)
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()}",
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": _lines(gpus)[1:],
    }


def _cpu_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


@cache
def _packages() -> dict[str, str]:
    # Reversed, so that the first on the path wins. A broken installation has no name.
    found = reversed([each.metadata for each in distributions()])
    versions = {canonicalize_name(m["Name"]): m["Version"] for m in found if m and "Name" in m}
    return dict(sorted(versions.items()))


def _git(project: Path, *arguments: str) -> bytes:
    return output_of("git", "--no-optional-locks", "-C", str(project), *arguments, timeout=20)


def _lines(output: bytes) -> list[str]:
    return output.decode(errors="replace").splitlines()
