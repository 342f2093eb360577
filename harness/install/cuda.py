"""What a build with NCCL needs: the CUDA toolkit, torch's own NCCL, and the GPUs to compile for."""

import os
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from subprocess import STDOUT

from harness.errors import UsageError
from harness.system import output_of

_NCCL_LIBRARY = "lib/libnccl.so.2"


class NcclUnavailable(UsageError):
    """Something that a build with NCCL needs is missing."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Horovod cannot be built with NCCL: {reason}.")


@dataclass(frozen=True)
class Cuda:
    """The toolkit and the NCCL to build with, and the GPUs to build for."""

    toolkit: Path
    nccl: Path
    architectures: tuple[int, ...]
    """Compute capabilities, such as 90 for an H100."""

    def prepare(self, scratch: Path) -> dict[str, str]:
        """Returns the build's variables, after making in `scratch` a link that they point to."""
        # The linker looks for libnccl.so, which torch's copy of NCCL comes without.
        (scratch / "libnccl.so").symlink_to(self.nccl / _NCCL_LIBRARY)
        return {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_INCLUDE": str(self.nccl / "include"),
            "HOROVOD_NCCL_LIB": str(scratch),
            "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(map(str, self.architectures)),
            # torch, Horovod and cmake each look for the toolkit in their own way.
            "CUDA_HOME": str(self.toolkit),
            "HOROVOD_CUDA_HOME": str(self.toolkit),
            "CUDAToolkit_ROOT": str(self.toolkit),
        }


def gpu_architectures() -> set[int]:
    """The compute capabilities of the NVIDIA GPUs that torch sees."""
    import torch

    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return {
        10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(count))
    }


def find_cuda() -> Cuda:
    """Raises NcclUnavailable, which says what is missing."""
    import torch

    if torch.version.cuda is None:
        raise NcclUnavailable(f"torch {torch.__version__} has no CUDA; install a CUDA build of it")
    toolkit = find_toolkit(torch.version.cuda)
    listing = output_of(str(toolkit / "bin/nvcc"), "--list-gpu-arch")
    supported = {int(number) for number in re.findall(rb"compute_(\d+)", listing)}
    return Cuda(toolkit, _find_nccl(), choose_architectures(gpu_architectures(), supported))


def find_toolkit(torch_cuda: str) -> Path:
    """The real root of a toolkit of the same major version as torch's CUDA."""
    major = torch_cuda.partition(".")[0]
    others = []
    for nvcc in _nvcc_candidates(major):
        release = re.search(r"release (\d+)\.\d+", output_of(nvcc, "--version").decode())
        # The nvcc on the path may be a script; a dry run tells where the real one lives.
        dry_run = output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull, stderr=STDOUT)
        home = re.search(r"^#\$ _HERE_=(.+)$", os.fsdecode(dry_run), re.MULTILINE)
        if release and home:
            if release[1] == major:
                return Path(home[1]).resolve().parent
            others.append(f"{nvcc} is {release[0]}")
    raise NcclUnavailable(
        f"torch uses CUDA {torch_cuda}, but {others[0] if others else 'no nvcc was found'}; "
        f"install a CUDA {major} toolkit, or set CUDA_HOME to where it is"
    )


def choose_architectures(gpus: Collection[int], supported: Collection[int]) -> tuple[int, ...]:
    """For each GPU, the newest that nvcc knows and it can run. With no GPU, one a generation."""
    if not supported or any(gpu < min(supported) for gpu in gpus):
        raise NcclUnavailable("nvcc cannot compile for these GPUs; set CUDA_HOME to one that can")
    if gpus:
        chosen = {max(known for known in supported if known <= gpu) for gpu in gpus}
    else:
        chosen = {min(supported), *(known for known in supported if known % 10 == 0)}
    return tuple(sorted(chosen))


def _nvcc_candidates(major: str) -> list[str]:
    if home := os.environ.get("CUDA_HOME"):
        return [f"{home}/bin/nvcc"]
    return ["nvcc", f"/usr/local/cuda-{major}/bin/nvcc", "/usr/local/cuda/bin/nvcc"]


def _find_nccl() -> Path:
    """The NCCL that torch loads, so that a process never holds two."""
    shipped = [Path(folder, "nvidia/nccl") for folder in sys.path]
    for root in [*shipped, Path(sys.prefix)]:  # conda puts it in the prefix
        if (root / _NCCL_LIBRARY).is_file() and (root / "include/nccl.h").is_file():
            return root.absolute()
    raise NcclUnavailable("this torch came without the nvidia-nccl package; install it from PyPI")
