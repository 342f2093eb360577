"""`determined.horovod.hvd`: Horovod's everyday calls, on whichever back end the trial has."""

from typing import Any

from torch import Tensor

from harness.collectives import Collectives
from harness.determined.cluster import running_context
from harness.determined.errors import Unsupported

_PLACES = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")


class _Horovod:
    """Has the functions of the module `horovod.torch` that trials are known to use."""

    Average, Sum = "average", "sum"

    def init(self) -> None:
        """The ranks have met already."""

    def require_horovod_type(self, horovod_type: str, reason: str) -> None:
        if horovod_type != "torch":
            raise Unsupported(f"horovod.{horovod_type}")

    def allreduce(
        self, tensor: Tensor, average: bool = True, name: str | None = None, op: str | None = None
    ) -> Tensor:
        if tensor.requires_grad:
            advice = "detach it, or use `context.distributed.all_gather`"
            raise Unsupported("hvd.allreduce of a tensor that needs a gradient", advice)
        total = tensor.contiguous().clone()
        _collectives().allreduce(total)
        is_mean = average if op is None else op == self.Average
        return (total / _collectives().size).to(total.dtype) if is_mean else total

    def allgather(self, tensor: Tensor, name: str | None = None) -> Tensor:
        return running_context("hvd").distributed.all_gather(tensor)

    def allgather_object(self, obj: Any, name: str | None = None) -> list[Any]:
        return _collectives().allgather_object(obj)

    def broadcast(self, tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
        copy = tensor.detach().clone()
        _collectives().broadcast(copy, root_rank)
        return copy

    def broadcast_object(self, obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
        return _collectives().broadcast_object(obj, root_rank)

    def barrier(self) -> None:
        _collectives().barrier()

    def __getattr__(self, name: str) -> Any:
        if name in _PLACES:
            return lambda: getattr(running_context("hvd").distributed, name)
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported(f"hvd.{name}", "use `context.distributed`")


def _collectives() -> Collectives:
    return running_context("hvd").state.run.collectives_for_trial()


hvd = _Horovod()
