"""Decides which Horovod this environment should have, and gets it there by the shortest way."""

from collections.abc import Callable
from pathlib import Path

from harness.collectives.horovod_status import horovod_status, torch_version
from harness.errors import HarnessError, UsageError
from harness.install import source
from harness.install.cuda import NcclUnavailable, find_cuda, gpu_architectures
from harness.install.toolchain import toolchain_problem
from harness.install.wheel import OnProgress, Target, build_wheel, install_wheel


class MissingTools(UsageError):
    """There is no wheel in the cache, and this machine cannot compile one."""


def ensure_horovod(
    *,
    nccl: bool | None,
    archive: Path | None,
    rebuild: bool,
    jobs: int | None,
    say: Callable[[str], None],
    on_progress: OnProgress,
) -> None:
    """Keeps a Horovod that fits, or installs one from the cache, or else builds one first.

    `nccl=None` asks for NCCL where a GPU and nvcc exist.
    """
    if archive is not None:
        source.verify(archive)
    torch = torch_version()
    if torch is None:
        raise UsageError("Horovod is built against torch, which is missing: `pip install torch`.")

    status = horovod_status()
    if nccl is None:
        # Unless asked, NCCL is never taken away: a login node has no GPU, but its jobs do.
        nccl = status.nccl or _can_add_nccl(say)
    transports = "NCCL and Gloo" if nccl else "Gloo"
    description = f"Horovod {source.VERSION} ({transports}) for torch {torch}"
    if status.usable and status.nccl == nccl and not rebuild:
        say(f"{description} is already installed.")
        return

    target = Target(torch, find_cuda() if nccl else None)
    wheel = None if rebuild else target.cached_wheel()
    if wheel is None:
        if problem := toolchain_problem():
            raise MissingTools(problem)
        say(f"Building {description}. This takes a few minutes, once.")
        wheel = build_wheel(target, archive, jobs, on_progress)
    else:
        say(f"Found {description} in the cache.")
    on_progress("Installing", None)
    install_wheel(wheel)
    if problem := horovod_status().problem:
        raise HarnessError(
            f"Installed {wheel}, but another `horovod` comes first on Python's path; "
            f"remove that one. {problem}"
        )
    say(f"Installed {wheel}")


def _can_add_nccl(say: Callable[[str], None]) -> bool:
    if not gpu_architectures():
        return False
    try:
        find_cuda()
    except NcclUnavailable as error:
        say(f"{error} Going on with Gloo alone.")
        return False
    return True
