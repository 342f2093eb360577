"""torch.distributed's default group, which a trial and its libraries find on either back end.

Their calls pass through here for three reasons. The harness must have nothing in flight when one
starts. A call that only one rank makes, which is harmless where there is no group, must not wait
for ever. And a trial that starts or ends a group of its own must not take this one away.

What a trial sees:

- `init_process_group` and `destroy_process_group` leave the group in place. With `world_size=1` the
  rank is a group of one until it destroys that, as rank 0 is in `evaluate_full_dataset`.
- `nn.SyncBatchNorm` works on the CPU too. It breaks a compiled graph, so leave out `fullgraph`.
- `DistributedDataParallel`, if compiled or with `static_graph`, counts all ranks alike.
- Data that is split by `dist.get_rank()` is read as on one rank, and cut by the harness. If it was
  split in the constructor, it is taken as sharded, and the run says so.
- After a call during backward, gradients are always sent after backward.
- Calls in compiled code, from another thread or on a group's methods do not pass through here. Make
  them on every rank, and not during backward.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.callers import user_line
from harness.collectives.base import CollectiveError
from harness.collectives.group import GroupObserver, TrialGroup
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.rank_info import RankInfo
from harness.collectives.roll_call import RollCall
from harness.devices import gpu_type
from harness.errors import HarnessError
from harness.torch_internals import diverted, functional_collectives, is_in_backward

# Some of these names are only in some versions of torch.
_COLLECTIVES = """
    all_gather all_gather_coalesced all_gather_into_tensor all_gather_object all_gather_single
    all_reduce all_reduce_coalesced all_to_all all_to_all_single barrier broadcast
    broadcast_object_list gather gather_object gather_single monitored_barrier reduce reduce_scatter
    reduce_scatter_single reduce_scatter_tensor scatter scatter_object_list
"""
_FUNCTIONAL = """
    all_gather_single all_gather_tensor all_gather_tensor_autograd all_reduce all_to_all_single
    all_to_all_single_autograd broadcast reduce_scatter_single reduce_scatter_tensor
    reduce_scatter_tensor_autograd
"""
_POINT_TO_POINT = "batch_isend_irecv irecv isend recv send"
_OUTPUT_LISTS = {
    "all_gather": "tensor_list",
    "all_gather_object": "object_list",
    "gather": "gather_list",
    "gather_object": "object_gather_list",
}
_ON_THE_WAY = (
    __name__,
    "torch._dynamo.eval_frame",
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
)
_signature = cache(inspect.signature)


class DefaultGroup(TrialGroup):
    """Watches the default group of several ranks, from when it is started until `close`."""

    def __init__(self, place: RankInfo, heartbeat: Heartbeat, store: dist.Store, is_ours: bool):
        """`is_ours` is False where a script has started the group, and so may end it."""
        super().__init__()
        self._size, self._is_ours = place.size, is_ours
        self._world = dist.group.WORLD
        self._solo: Any = dist.new_group(
            [place.rank], backend="gloo", use_local_synchronization=True
        )
        self._thread, self._is_in_call = threading.current_thread(), False
        self._process, self._went_alone = os.getpid(), False
        self._roll_call = RollCall(
            store, place.rank, place.size, lambda: heartbeat.issued + self._moves
        )
        detours: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(
                _functions(dist, _COLLECTIVES), partial(self._outermost, self._collective)
            ),
            **dict.fromkeys(
                _functions(functional_collectives, _FUNCTIONAL),
                partial(self._outermost, self._functional),
            ),
            **dict.fromkeys(_functions(dist, _POINT_TO_POINT), self._point_to_point),
            **dict.fromkeys([dist.get_rank, dist.get_world_size], self._question),
            DistributedDataParallel.forward: self._data_parallel,
        }
        if is_ours:
            detours |= {dist.init_process_group: self._init, dist.destroy_process_group: self._end}
        self._detours = ExitStack()
        for function, detour in detours.items():
            self._detours.enter_context(diverted(function, detour))
        self._detours.enter_context(
            diverted(nn.SyncBatchNorm.forward, self._sync_batch_norm, _is_training)
        )

    def stop_watching(self) -> None:
        self._detours.close()
        self._roll_call.close()

    def close(self) -> None:
        self.stop_watching()
        if dist.is_initialized():  # A script may have destroyed all groups already.
            dist.group.WORLD = self._world
            dist.destroy_process_group(None if self._is_ours else self._solo)

    def begin_trial(self, observer: GroupObserver) -> None:
        super().begin_trial(observer)
        if self.is_alone:  # The trial before started a group of one, and never ended it.
            dist.group.WORLD = self._world

    def alone(self) -> AbstractContextManager[None]:
        return _default_group_is(self._solo if dist.is_initialized() else None)

    def hidden(self) -> AbstractContextManager[None]:
        return _default_group_is(None)

    @property
    def is_alone(self) -> bool:
        return dist.group.WORLD is self._solo

    def meet(self, subject: str, note: Any = None) -> list[Any] | None:
        try:
            return None if self.is_alone else self._roll_call.meet(subject, note)
        except dist.DistError as error:
            raise CollectiveError(f"torch.distributed: {error}") from error

    def _outermost(
        self, run: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        if os.getpid() != self._process:  # The back end's threads do not survive a fork.
            raise HarnessError(
                f"{user_line()}: torch.distributed.{original.__name__} cannot be called in a "
                "loader's worker. Set `num_workers=0`."
            )
        # Some are made of others; and a thread of the trial's own has no place in the run's order.
        if self._is_in_call or not (threading.current_thread() is self._thread or is_in_backward()):
            return original(*args, **options)
        arguments = _signature(original).bind(*args, **options).arguments
        self._is_in_call = True
        try:
            return run(original, arguments)
        finally:
            self._is_in_call = False

    def _collective(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        tensor = arguments.get("tensor", arguments.get("input_tensor"))
        if not self._all_come(original.__name__, arguments.get("group"), tensor):
            return self._run_alone(original, arguments)
        work = original(**arguments)
        if arguments.get("async_op") and work and _uses_gpu():
            work.wait()  # This orders the streams, so the harness's next operation runs after it.
        return work

    def _functional(self, original: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        """Its backward pass goes straight to the back end, so a hook announces that."""

        def announce(_: object = None) -> None:
            if not self._all_come(original.__name__, arguments["group"], None):
                raise _needs_all_ranks(original.__name__)

        if not self.is_alone:
            announce()
        result = original(**arguments)
        if wait := getattr(result, "trigger_wait", None):
            wait()  # or it might still be in flight when the harness's next operation starts
        if result.requires_grad and not self.is_alone:
            result.register_hook(announce)
        return result

    def _all_come(self, name: str, group: Any, tensor: Any) -> bool:
        """Makes way for a collective. Who belongs in a group of the trial's own is its business."""
        note = self.observer.make_way()
        if not dist.is_initialized() or not (group is None or group is self._world):
            return True
        # Two metrics make the same calls, so only the lines that compute them tell them apart.
        subject = f"{name} {user_line()}" if _library() == "torchmetrics" else name
        found = self.meet(subject, (tensor.numel() if isinstance(tensor, Tensor) else 0, note))
        self._went_alone = found is None
        if found is None:
            return False
        sizes, notes = zip(*found, strict=True)
        if len(set(sizes)) > 1:
            raise HarnessError(
                f"{user_line()}: torch.distributed.{name} needs tensors of one size, but the "
                f"ranks' have {', '.join(map(str, sizes))} elements. Gather with "
                "`context.distributed.all_gather`, which takes any number of rows; or choose a "
                "`global_batch_size` that the ranks divide, and set `drop_last=True`."
            )
        self.observer.on_collective(name, notes)
        return True

    def _run_alone(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """As in a group of one, in which a list of every rank's results has one item."""
        name = original.__name__
        if outputs := arguments.get(_OUTPUT_LISTS.get(name, "")):
            del outputs[1:]
        if not (self.is_alone or name.endswith("barrier")):
            self.observer.on_lone_collective(name)
        try:
            with self.alone():
                return original(**arguments | {"group": None})
        except (RuntimeError, ValueError) as error:
            raise _needs_all_ranks(name) from error

    def _point_to_point(self, original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self.observer.make_way()
        return original(*args, **options)

    def _question(self, original: Callable[..., int], group: Any = None) -> int:
        library = _library()
        if library == "torchmetrics" and original.__name__ == "get_rank":
            # It indexes what it has gathered.
            return 0 if self._went_alone or self.is_alone else original(group)
        if library not in ("torch", "torchmetrics", "harness"):
            self._asked.add(original.__name__)
        return original(group)

    def _sync_batch_norm(
        self, original: Callable[..., Tensor], module: nn.SyncBatchNorm, input: Tensor
    ) -> Tensor:
        """torch's own way needs a GPU, and ranks that count alike."""
        if not module.training or module.process_group not in (None, self._world):
            return original(module, input)
        with self.observer.sharing_statistics(), self.hidden():
            return original(module, input)

    def _data_parallel(
        self,
        original: Callable[..., Any],
        module: DistributedDataParallel,
        /,
        *args: Any,
        **options: Any,
    ) -> Any:
        """Its averaging would come first, and count all ranks alike. A static graph needs it."""
        is_needless = not module.static_graph and self.observer.averages_gradients_of(module)
        with module.no_sync() if is_needless else nullcontext():
            return original(module, *args, **options)

    def _init(self, original: Callable[..., None], /, *args: Any, **options: Any) -> None:
        size = _signature(original).bind(*args, **options).arguments.get("world_size", -1)
        if size not in (-1, 1, self._size):
            raise HarnessError(
                f"{user_line()}: `init_process_group` asks for {size} ranks, but the trial has "
                f"{self._size}, whose default group is started already. Remove the call."
            )
        dist.group.WORLD = self._solo if size == 1 else self._world

    def _end(self, original: Callable[..., None], group: Any = None) -> None:
        if group in (None, self._world, self._solo):
            dist.group.WORLD = self._world
        else:
            original(group)


@contextmanager
def _default_group_is(group: dist.ProcessGroup | None) -> Iterator[None]:
    before: Any = dist.group.WORLD
    dist.group.WORLD = group
    try:
        yield
    finally:
        dist.group.WORLD = before


def _uses_gpu() -> bool:
    return torch.get_device_module(gpu_type()).is_initialized()


def _is_training(module: nn.Module, input: Tensor) -> bool:
    return module.training


def _functions(module: Any, names: str) -> list[Callable[..., Any]]:
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


def _needs_all_ranks(name: str) -> HarnessError:
    return HarnessError(
        f"{user_line()}: torch.distributed.{name} needs all ranks, but the others do not call it "
        "here. Call it on every rank."
    )


def _library() -> str:
    """The package that has called torch.distributed. torch's samplers count as the trial's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module if module.startswith("torch.utils.data") else module.partition(".")[0]
