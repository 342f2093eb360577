"""Runs a pattern's code, unchanged, under each peer. A peer is the pattern's kit.

Accumulation follows the recipe in all of their manuals: divide the loss by the window's length,
let `.grad` add up, and step and zero once per window.
"""

import itertools
import random
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest.mock import patch

import horovod.torch as hvd
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import GradientAccumulationPlugin
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contest.cases import BATCHES
from tests.exactness import serial

RANKS = 2
_BACKWARD = torch.Tensor.backward


class Parallel(nn.Module):
    """Is called through the peer's wrapper, and lets a pattern reach the layers inside."""

    def __init__(self, inner, wrapper):
        super().__init__()
        self.inner = inner
        self.__dict__["wrapper"] = wrapper

    def forward(self, *args):
        return self.wrapper(*args)

    def __getitem__(self, index):
        return self.inner[index]

    def __getattr__(self, name):
        return getattr(self._modules["inner"], name) if name != "inner" else self._modules[name]


class Windowed:
    """Steps at a window's end, and until then ignores the calls that would zero its gradients."""

    def __init__(self, peer, optimizer, step):
        self._peer, self._optimizer, self._step = peer, optimizer, step
        self._is_owed = False

    def __getattr__(self, name):
        return getattr(self._optimizer, name)

    def step(self, *closure):
        self._is_owed = True
        return self.settle(*closure) if self._peer.ends_window else None

    def settle(self, *closure):
        is_owed, self._is_owed = self._is_owed, False
        return self._step(*closure) if is_owed else None

    def zero_grad(self):
        if not self._is_owed:
            self._optimizer.zero_grad()


class Peer:
    choices: tuple[dict, ...]
    """Each set of options to try, starting with the defaults."""

    def __init__(self):
        self.wrappers, self.optimizers = [], []
        self.length, self.ends_window = 1, True

    def train(self, case, frequency, rank, on_batch):
        random.seed(serial.SEED)
        torch.manual_seed(serial.SEED)
        by_epoch = frequency if isinstance(frequency, dict) else {0: frequency}
        self.length = by_epoch[0]
        pattern = case.pattern(self)
        data = serial.make_data(case.samples)
        batches = list(zip(*(part.split(case.batch_size) for part in data), strict=True))
        left = 0
        for index in range(BATCHES):
            epoch, place = divmod(index, len(batches))
            if not left:
                left = self.length = by_epoch[max(start for start in by_epoch if start <= epoch)]
                self.begin_window()
            left -= 1
            self.ends_window = not left
            with self.around_batch(), self._routing_backward():
                pattern.train(*(part.tensor_split(RANKS)[rank] for part in batches[place]), index)
                for optimizer in self.optimizers if self.ends_window else ():
                    optimizer.settle()
            on_batch()
        return [self.whole(weight) for weight in pattern.weights()]

    def model(self, model):
        self.wrappers.append(self.wrap_model(model))
        return Parallel(model, self.wrappers[-1])

    def optimizer(self, optimizer, frequency=None):
        assert frequency is None, "no peer has a window per optimizer"
        if hasattr(optimizer, "pc_backward"):  # It is no optimizer, but holds one.
            optimizer.optimizer = self.optimizer(optimizer.optimizer)
            return optimizer
        self.optimizers.append(self.wrap_optimizer(optimizer))
        return self.optimizers[-1]

    def clip_and_step(self, optimizer, clip):
        if self.ends_window:
            self.before_clipping()
            clip(serial.parameters_of(optimizer))
        optimizer.step()
        optimizer.zero_grad()

    def wrap_model(self, model):
        return model

    def wrap_optimizer(self, optimizer):
        return Windowed(self, optimizer, optimizer.step)

    def run_backward(self, loss, **options):
        (loss / self.length).backward(**options)

    def around_batch(self):
        return nullcontext()

    def begin_window(self):
        pass

    def before_clipping(self):
        pass

    def whole(self, weight):
        return weight

    def _routing_backward(self):
        """Has the pattern's `loss.backward()` call what the manual puts in its place."""

        def backward(loss, **options):
            with patch.object(torch.Tensor, "backward", _BACKWARD):
                self.run_backward(loss, **options)

        return patch.object(torch.Tensor, "backward", backward)


class Ddp(Peer):
    choices = tuple(
        sync | flags
        for sync in ({}, {"sync_each_batch": True})
        for flags in ({}, {"find_unused_parameters": True}, {"static_graph": True})
    )

    def __init__(self, sync_each_batch=False, **flags):
        super().__init__()
        self.sync_each_batch, self.flags = sync_each_batch, flags

    def wrap_model(self, model):
        return DistributedDataParallel(model, **self.flags)

    def around_batch(self):
        stack = ExitStack()
        for wrapper in () if self.ends_window or self.sync_each_batch else self.wrappers:
            stack.enter_context(self.no_sync(wrapper))
        return stack

    def no_sync(self, wrapper):
        return wrapper.no_sync()


class Accelerate(Ddp):
    def __init__(self, **options):
        super().__init__(**options)
        self.accelerator = Accelerator(
            cpu=True,
            kwargs_handlers=[DistributedDataParallelKwargs(**self.flags)],
            gradient_accumulation_plugin=GradientAccumulationPlugin(
                num_steps=1, sync_each_batch=self.sync_each_batch
            ),
        )
        assert self.accelerator.num_processes == RANKS

    def wrap_model(self, model):
        return self.accelerator.prepare(model)

    def wrap_optimizer(self, optimizer):
        return Windowed(self, optimizer, self.accelerator.prepare(optimizer).step)

    def run_backward(self, loss, **options):
        self.accelerator.backward(loss, **options)

    def begin_window(self):
        self.accelerator.gradient_accumulation_steps, self.accelerator.step = self.length, 0

    def around_batch(self):
        return self.accelerator.accumulate(*self.wrappers)


class LightningFabric(Ddp):
    def __init__(self, **options):
        super().__init__(**options)
        self.fabric = Fabric(accelerator="cpu", devices=RANKS, strategy=DDPStrategy(**self.flags))
        self.fabric.launch()

    def wrap_model(self, model):
        return self.fabric.setup_module(model)

    def wrap_optimizer(self, optimizer):
        if not isinstance(optimizer, torch.optim.Optimizer):  # Fabric need not know of it.
            return super().wrap_optimizer(optimizer)
        return Windowed(self, optimizer, self.fabric.setup_optimizers(optimizer).step)

    def run_backward(self, loss, **options):
        self.fabric.backward(loss / self.length, **options)

    def no_sync(self, wrapper):
        return self.fabric.no_backward_sync(wrapper)


class Fsdp2(Peer):
    choices = tuple(
        sync | layers | flags
        for sync in ({}, {"sync_each_batch": True})
        for layers in ({}, {"by_layer": True})
        for flags in ({}, {"reduce_unused": True}, {"keep_whole": True})
    )

    def __init__(
        self, sync_each_batch=False, by_layer=False, reduce_unused=False, keep_whole=False
    ):
        """`by_layer` shards each layer before the model, which is otherwise one group.

        `keep_whole` leaves the weights gathered from the forward call until `loss.backward()`.
        """
        super().__init__()
        self.sync_each_batch, self.by_layer = sync_each_batch, by_layer
        self.reduce_unused, self.keep_whole = reduce_unused, keep_whole
        self.mesh = init_device_mesh("cpu", (RANKS,))

    def model(self, model):
        layers = [m for m in model.modules() if list(m.parameters(recurse=False))]
        for module in [*layers, model] if self.by_layer else [model]:
            fully_shard(module, mesh=self.mesh)
        if self.reduce_unused:
            model.set_reduce_scatter_unused_params(True)
        if self.keep_whole:
            model.set_reshard_after_forward(False)
            model.set_reshard_after_backward(False)
        self.wrappers.append(model)
        return model

    def around_batch(self):
        for model in self.wrappers:
            model.set_requires_gradient_sync(self.ends_window or self.sync_each_batch)
        return nullcontext()

    def run_backward(self, loss, **options):
        for model in self.wrappers:
            model.set_reshard_after_backward(True)
        super().run_backward(loss, **options)
        for model in self.wrappers:
            model.set_reshard_after_backward(not self.keep_whole)

    def whole(self, weight):
        return weight.full_tensor() if isinstance(weight, DTensor) else weight


class Horovod(Peer):
    choices = (
        {},
        {"broadcast_state": False},
        {"broadcast_state": False, "passes": 2},
        {"broadcast_state": False, "synchronize": True},
    )
    _numbers = itertools.count()

    def __init__(self, broadcast_state=True, passes=1, synchronize=False):
        """`passes` is backward calls per batch. `synchronize` calls that method after each one."""
        super().__init__()
        self.broadcast_state, self.passes, self.synchronize = broadcast_state, passes, synchronize
        self.distributed = []
        self.is_synchronized = synchronize

    def model(self, model):
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return model

    def wrap_optimizer(self, optimizer):
        named = [(f"p{next(self._numbers)}", p) for p in serial.parameters_of(optimizer)]
        optimizer = hvd.DistributedOptimizer(optimizer, named)
        if self.broadcast_state:
            hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        self.distributed.append(optimizer)
        return Windowed(self, optimizer, partial(self._step, optimizer))

    def begin_window(self):
        for optimizer in () if self.synchronize else self.distributed:
            optimizer.set_backward_passes_per_step(self.length * self.passes)

    def run_backward(self, loss, **options):
        super().run_backward(loss, **options)
        for optimizer in self.distributed if self.synchronize else ():
            optimizer.synchronize()

    def before_clipping(self):
        for optimizer in self.distributed:
            optimizer.synchronize()
        self.is_synchronized = True

    def _step(self, optimizer, *closure):
        with optimizer.skip_synchronize() if self.is_synchronized else nullcontext():
            return optimizer.step(*closure)


PEERS = {
    "Horovod": Horovod,
    "DDP": Ddp,
    "FSDP2": Fsdp2,
    "Accelerate": Accelerate,
    "Fabric": LightningFabric,
}
