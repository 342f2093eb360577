"""Which back end a trial uses. Imports no torch."""

from typing import NamedTuple

from harness.collectives.horovod_status import horovod_status
from harness.errors import UsageError


class Choice(NamedTuple):
    """A back end, and why `auto` passed over an installed Horovod if it did."""

    backend: str
    notice: str | None = None


def choose_backend(requested: str, *, on_gpu: bool) -> Choice:
    """Resolves `distributed.backend`. Only `auto` ever falls back."""
    if requested == "torch":
        return Choice("torch")
    status = horovod_status()
    if status.usable and (status.nccl or not on_gpu):
        return Choice("horovod")
    problem = status.problem or (
        "Horovod was built without NCCL, so it would copy every gradient to the host. "
        "Run `harness install-horovod` on a machine with a GPU and nvcc."
    )
    if requested == "horovod":
        raise UsageError(f"distributed.backend is horovod, which cannot be used. {problem}")
    return Choice("torch", f"Using torch.distributed. {problem}" if status.installed else None)
