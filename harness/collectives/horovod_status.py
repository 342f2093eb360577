"""Whether the installed Horovod can be used, read from its files.

Importing it to find out would take seconds, and one built for another torch may crash the process.
"""

import importlib.util
import json
import mmap
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# Names that are in the compiled extension only if that library was built in.
_GLOO_MARK = b"HOROVOD_GLOO_RENDEZVOUS_ADDR"
_NCCL_MARK = b"ncclCommInitRank"


@dataclass(frozen=True)
class HorovodStatus:
    """Whether Horovod is installed, fits this torch, and has NCCL."""

    installed: bool
    nccl: bool = False
    problem: str | None = None
    """Why it cannot be used, and how to mend that."""

    @property
    def usable(self) -> bool:
        return self.problem is None


def horovod_status() -> HorovodStatus:
    """The state of the Horovod that `import horovod` would find."""
    package = _package_folder("horovod")
    if package is None:
        return HorovodStatus(
            installed=False,
            problem="Horovod is not installed. Run `harness install-horovod` to build it.",
        )
    if fault := _fault_of(package):
        return HorovodStatus(
            installed=True,
            problem=f"The installed Horovod {fault}. Run `harness install-horovod` to replace it.",
        )
    return HorovodStatus(installed=True, nccl=_contains(_extension_of(package), _NCCL_MARK))


def torch_version() -> str | None:
    """What `torch.__version__` would be. The package's metadata may lack its `+cu130`."""
    package = _package_folder("torch")
    if package is None or not (package / "version.py").is_file():
        return None
    source = (package / "version.py").read_text()
    found = re.search(r"""^__version__ = ['"](.+)['"]""", source, re.MULTILINE)
    return found[1] if found else None


def _fault_of(package: Path) -> str | None:
    built_for, current = _torch_built_for(package), torch_version()
    extension = _extension_of(package)
    if built_for is None:
        return "was built without PyTorch support"
    if built_for != current:
        found = f"torch {current} is installed" if current else "torch is not installed"
        return f"was built for torch {built_for}, but {found}"
    if not extension.is_file() or extension.stat().st_size == 0:
        return f"has no compiled extension for this Python ({extension})"
    if not _contains(extension, _GLOO_MARK):
        return "was built without Gloo, through which ranks find each other"
    return None


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    # A folder that merely has the name is a namespace package, which has no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def _torch_built_for(package: Path) -> str | None:
    try:
        return json.loads((package / "metadata.json").read_text()).get("pytorch")
    except (OSError, ValueError):
        return None


def _extension_of(package: Path) -> Path:
    return package / "torch" / f"mpi_lib_v2{sysconfig.get_config_var('EXT_SUFFIX')}"


def _contains(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(mark) >= 0
