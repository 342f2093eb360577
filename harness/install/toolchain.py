"""The tools that compile Horovod, and the command that installs those that are missing."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from harness.system import output_of

_OLDEST_CMAKE = (3, 13)


class _Tool(NamedTuple):
    """A build tool, and the packages that hold it."""

    name: str
    deb: str
    rpm: str


_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_COMPILER = _Tool("a C++20 compiler", deb="g++", rpm="gcc-c++")
_MAKE = _Tool("make", deb="make", rpm="make")
_CMAKE = _Tool("cmake 3.13 or later", deb="cmake", rpm="cmake")
_HEADERS = _Tool("Python's headers", deb=f"{_PYTHON}-dev", rpm=f"{_PYTHON}-devel")


def toolchain_problem() -> str | None:
    """One line that names each missing tool and how to install it, or None if all are there."""
    present = {
        _COMPILER: _compiles_cxx20(),
        _MAKE: shutil.which("make") is not None,
        _CMAKE: find_cmake() is not None,
        _HEADERS: Path(sysconfig.get_path("include"), "Python.h").is_file(),
    }
    missing = [tool for tool, found in present.items() if not found]
    if not missing:
        return None
    names = " and ".join(tool.name for tool in missing)
    return f"Building Horovod needs {names}: run `{_install_command(missing)}`."


def find_cmake() -> str | None:
    """A recent cmake, also one that pip put in an environment that is not activated."""
    for path in (sysconfig.get_path("scripts"), None):
        cmake = shutil.which("cmake", path=path)
        version = re.search(rb"(\d+)\.(\d+)", output_of(cmake, "--version")) if cmake else None
        if version and (int(version[1]), int(version[2])) >= _OLDEST_CMAKE:
            return cmake
    return None


def _compiles_cxx20() -> bool:
    # As cmake chooses: $CXX if set, otherwise the first of the usual names.
    usual = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    compiler = shlex.split(os.environ.get("CXX", "")) or [usual]
    return bool(output_of(*compiler, "-std=c++20", "-S", "-o", "-", "-x", "c++", os.devnull))


def _install_command(tools: list[_Tool]) -> str:
    if tools == [_CMAKE]:  # needs no root
        return shlex.join([sys.executable, "-m", "pip", "install", "cmake"])
    sudo = "" if os.geteuid() == 0 else "sudo "
    if manager := next(filter(shutil.which, ("dnf", "yum", "zypper")), None):
        return f"{sudo}{manager} install {' '.join(tool.rpm for tool in tools)}"
    return f"{sudo}apt-get install {' '.join(tool.deb for tool in tools)}"
