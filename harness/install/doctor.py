"""Finds out what is installed and what works on this machine, by trying it."""

import importlib.metadata
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import psutil
from packaging.requirements import Requirement

from harness.collectives.horovod_status import HorovodStatus, horovod_status
from harness.errors import HarnessError
from harness.install.cuda import NcclUnavailable, find_cuda
from harness.install.toolchain import toolchain_problem
from harness.launch.ranks import Placement, launch
from harness.system import output_of

if TYPE_CHECKING:
    from harness.collectives import Collectives

Backend = Literal["horovod", "torch"]

_DISTRIBUTION = "trial-harness"
_BACKEND_NAMES = {"horovod": "Horovod", "torch": "torch.distributed"}
_OPTIONAL = {
    "s3fs": "checkpoints on S3",
    "mlflow-skinny": "logging to MLflow",
    "wandb": "logging to Weights & Biases",
}
_ALLREDUCE_TIMEOUT = 300.0
_ENOUGH_SHARED_MEMORY = 1024**3


@dataclass(frozen=True)
class Diagnosis:
    """One line of the report. Runs can do without a `note`; a `problem` gets in their way."""

    verdict: Literal["ok", "note", "problem"]
    subject: str
    detail: str


def examine() -> Iterator[Diagnosis]:
    """Yields each diagnosis as soon as it is known, the quick ones first."""
    yield Diagnosis("ok", "Python", f"{platform.python_version()} at {sys.executable}")
    yield from examine_packages()
    yield _examine_machine()
    try:
        import torch
    except Exception as error:  # a broken install fails in many ways
        detail = f"`import torch` fails with {type(error).__name__}: {error}. Reinstall torch."
        yield Diagnosis("problem", "torch", detail)
        return
    yield Diagnosis("ok", "torch", torch.__version__)
    yield from _examine_gpus()
    horovod = horovod_status()
    yield _examine_horovod(horovod)
    if horovod.usable:
        yield from try_allreduce("horovod", on_gpus=horovod.nccl)
    yield from try_allreduce("torch", on_gpus=True)


def examine_packages() -> Iterator[Diagnosis]:
    """Whether the declared dependencies are there, and which optional ones are."""
    version = _version_of(_DISTRIBUTION)
    if version is None:
        yield Diagnosis("note", _DISTRIBUTION, "runs from a source tree, without being installed.")
    elif unmet := list(_unmet_requirements()):
        quoted = " ".join(f"'{requirement}'" for requirement in unmet)
        detail = f"{version} lacks what it depends on. Run `pip install {quoted}`."
        yield Diagnosis("problem", _DISTRIBUTION, detail)
    else:
        yield Diagnosis("ok", _DISTRIBUTION, f"{version}, with fastai {_version_of('fastai')}")
    for name, purpose in _OPTIONAL.items():
        # mlflow holds all that mlflow-skinny does.
        if version := _version_of(name) or _version_of(name.removesuffix("-skinny")):
            yield Diagnosis("ok", name, f"{version}, for {purpose}")
        else:
            yield Diagnosis(
                "note", name, f"not installed. For {purpose}, run `pip install {name}`."
            )


def try_allreduce(backend: Backend, *, on_gpus: bool) -> Iterator[Diagnosis]:
    """Starts two ranks and checks their sum: on the CPU, then on any GPUs if asked."""
    yield _try_allreduce(backend, "cpu", share_gpus=False)
    if on_gpus and (gpus := _gpu_count()):
        yield _try_allreduce(backend, "cuda", share_gpus=gpus == 1)


def _try_allreduce(backend: Backend, device: Literal["cpu", "cuda"], share_gpus: bool) -> Diagnosis:
    subject = f"{_BACKEND_NAMES[backend]} on {'CPU' if device == 'cpu' else 'GPU'}"
    ranks = "two ranks sharing one GPU" if share_gpus else "two ranks"
    placement = Placement(
        ranks=2, backend=backend, device=device, share_gpus=share_gpus, timeout=_ALLREDUCE_TIMEOUT
    )
    try:
        results = launch(_sum_over_ranks, placement)
    except HarnessError as error:
        # With one GPU, only runs that ask to share it depend on this.
        return Diagnosis("note" if share_gpus else "problem", subject, f"{ranks} failed: {error}")
    expected = [(backend, device, [3.0, 6.0])] * len(results)
    if results != expected:
        return Diagnosis("problem", subject, f"{ranks} gave {results}, not {expected}.")
    return Diagnosis("ok", subject, f"an allreduce over {ranks} gave the right sum")


def _sum_over_ranks(collectives: "Collectives", link: object) -> tuple[str, str, list[float]]:
    import torch

    values = torch.tensor([1.0, 2.0], device=collectives.device) * (collectives.rank + 1)
    collectives.allreduce(values)
    return collectives.name, values.device.type, values.tolist()


def _examine_machine() -> Diagnosis:
    memory = psutil.virtual_memory().total / 1024**3
    detail = (
        f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores, {memory:.0f} GiB"
    )
    try:
        shared = shutil.disk_usage("/dev/shm").total
    except OSError:
        shared = 0
    if shared >= _ENOUGH_SHARED_MEMORY:
        return Diagnosis("ok", "Machine", detail)
    return Diagnosis(
        "note",
        "Machine",
        f"{detail}. /dev/shm holds only {shared // 1024**2} MiB, which data loaders' workers and "
        "NCCL may exhaust. In Docker, pass `--shm-size=8g`.",
    )


def _examine_gpus() -> Iterator[Diagnosis]:
    import torch

    for index in range(_gpu_count()):
        gpu = torch.cuda.get_device_properties(index)
        about = f"{gpu.name}, {gpu.total_memory / 1024**3:.0f} GiB, sm_{gpu.major}{gpu.minor}"
        try:
            torch.ones(1, device=f"cuda:{index}").sum().item()
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            advice = "Free it if it is in use, or install a build of torch that supports it."
            yield Diagnosis(
                "problem", f"GPU {index}", f"{about} cannot compute: {reason}. {advice}"
            )
        else:
            yield Diagnosis("ok", f"GPU {index}", about)
    if _gpu_count():
        return
    if b"GPU 0" not in output_of("nvidia-smi", "--list-gpus"):
        yield Diagnosis("note", "GPUs", "none found. Ranks run on the CPU.")
    elif torch.version.cuda is None:
        detail = "nvidia-smi lists some, but this torch has no CUDA. Install a CUDA build of torch."
        yield Diagnosis("problem", "GPUs", detail)
    else:
        detail = (
            "nvidia-smi lists some, but torch sees none. Check CUDA_VISIBLE_DEVICES, and that "
            f"the driver is recent enough for CUDA {torch.version.cuda}."
        )
        yield Diagnosis("problem", "GPUs", detail)


def _examine_horovod(status: HorovodStatus) -> Diagnosis:
    if not status.usable:
        meanwhile = "Until then, `backend: auto` takes torch.distributed."
        detail = " ".join(filter(None, [status.problem, toolchain_problem(), meanwhile]))
        return Diagnosis("problem" if status.installed else "note", "Horovod", detail)
    built = f"{_version_of('horovod')}, built for this torch with Gloo"
    if status.nccl or not _gpu_count():
        return Diagnosis("ok", "Horovod", f"{built} and NCCL" if status.nccl else built)
    remedy = "Run `harness install-horovod --nccl`."
    try:
        find_cuda()
    except NcclUnavailable as error:
        remedy = f"{error} Then run `harness install-horovod --nccl`."
    return Diagnosis("problem", "Horovod", f"{built}, but without NCCL for the GPUs. {remedy}")


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _unmet_requirements() -> Iterator[Requirement]:
    for requirement in map(Requirement, importlib.metadata.requires(_DISTRIBUTION) or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        version = _version_of(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            yield requirement


def _version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
