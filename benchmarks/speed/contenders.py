"""One training loop per contender, written as its manual says. Each runs as one rank."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from types import ModuleType
from typing import Any

import accelerate
import horovod.torch
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import harness
import harness.api
import harness.horovod
import harness.training.loop
from benchmarks.speed.meter import Meter
from benchmarks.speed.workloads import Case

Contender = Callable[[Case, int, str], None]
"""Trains a case as one rank, reporting to the referee at an address."""


def device_of(case: Case, rank: int) -> torch.device:
    if case.device == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def ddp_flags(case: Case) -> dict[str, bool]:
    # `static_graph` fails together with `no_sync`.
    static = case.accumulation == 1
    return {"gradient_as_bucket_view": True, "broadcast_buffers": False, "static_graph": static}


def plain_loop(case: Case, rank: int, meter: Meter, model: Any, optimizer: Any) -> None:
    for index, (inputs, labels) in enumerate(case.batches_for(rank, device_of(case, rank))):
        meter.tick()
        steps = (index + 1) % case.accumulation == 0
        with nullcontext() if steps else getattr(model, "no_sync", nullcontext)():
            loss = cross_entropy(model(inputs), labels)
            (loss if case.accumulation == 1 else loss / case.accumulation).backward()
        if steps:
            optimizer.step()
            optimizer.zero_grad()


def no_synchronisation(case: Case, rank: int, referee: str) -> None:
    meter = Meter(case, referee)
    model = case.model().to(device_of(case, rank))
    plain_loop(case, rank, meter, model, case.optimizer(model))


def with_torch_loader(case: Case, rank: int, referee: str) -> None:
    """One rank's loop as people write it."""
    meter, device = Meter(case, referee), device_of(case, rank)
    model = case.model().to(device)
    optimizer = case.optimizer(model)
    loader = DataLoader(
        TensorDataset(*case.data()), case.batch_size, pin_memory=device.type != "cpu"
    )
    for inputs, labels in islice(chain.from_iterable(repeat(loader)), case.length):
        meter.tick()
        outputs = model(inputs.to(device, non_blocking=True))
        cross_entropy(outputs, labels.to(device, non_blocking=True)).backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp(case: Case, rank: int, referee: str) -> None:
    meter = Meter(case, referee)
    model = case.model().to(device_of(case, rank))
    dist.init_process_group("gloo" if case.device == "cpu" else "nccl")
    model = DistributedDataParallel(model, **ddp_flags(case))
    plain_loop(case, rank, meter, model, case.optimizer(model))
    dist.barrier()


def horovod_script(hvd: ModuleType, case: Case, rank: int, referee: str) -> None:
    meter = Meter(case, referee)
    hvd.init()
    model = case.model().to(device_of(case, rank))
    optimizer = hvd.DistributedOptimizer(
        case.optimizer(model), model.named_parameters(), backward_passes_per_step=case.accumulation
    )
    hvd.broadcast_parameters(model.state_dict(), 0)
    plain_loop(case, rank, meter, model, optimizer)
    hvd.shutdown()


def with_accelerate(case: Case, rank: int, referee: str) -> None:
    meter = Meter(case, referee)
    accelerator = accelerate.Accelerator(
        cpu=case.device == "cpu",
        gradient_accumulation_steps=case.accumulation,
        kwargs_handlers=[accelerate.DistributedDataParallelKwargs(**ddp_flags(case))],
    )
    model = case.model().to(accelerator.device)
    model, optimizer = accelerator.prepare(model, case.optimizer(model))
    assert case.ranks == 1 or isinstance(model, DistributedDataParallel)
    for inputs, labels in case.batches_for(rank, accelerator.device):
        meter.tick()
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.wait_for_everyone()


def with_lightning(case: Case, rank: int, referee: str) -> None:
    meter = Meter(case, referee)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = case.model()

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            meter.tick()
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return case.optimizer(self.model)

    device = device_of(case, rank)
    strategy = DDPStrategy(
        parallel_devices=[device] * case.ranks,
        cluster_environment=TorchElasticEnvironment(),
        **ddp_flags(case),
    )
    trainer = lightning.Trainer(
        accelerator=case.device,
        devices=case.ranks if case.device == "cpu" else "auto",
        strategy=strategy,
        accumulate_grad_batches=case.accumulation,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(Module(), case.batches_for(rank, device))


class TimedTrial(harness.Trial):
    def __init__(self, case: Case, referee: str, context: harness.TrialContext) -> None:
        self.case, self.meter, self.context = case, Meter(case, referee), context
        self.model = context.wrap_model(case.model())
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self) -> harness.DataLoader:
        size = self.case.batch_size * self.case.pieces
        return harness.DataLoader(TensorDataset(*self.case.data()), size)

    def build_validation_data_loader(self) -> harness.DataLoader:
        return harness.DataLoader([0])

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        self.meter.tick()
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"loss": 0.0}


def experiment_for(case: Case, backend: str) -> dict[str, Any]:
    return {
        "optimizers": {"main": {"recipe": "torch.AdamW", "args": {"lr": 1e-4}}},
        "optimizations": {"aggregation_frequency": case.accumulation, **dict(case.settings)},
        "resources": {"slots_per_trial": case.ranks, "device": case.device, "share_gpus": True},
        "distributed": {"backend": backend},
        "searcher": {"max_length": {"batches": -(-case.length // case.pieces)}},
    }


def with_harness(backend: str, case: Case, rank: int, referee: str) -> None:
    """`harness run`'s whole loop, with its loader, its metrics and its check of the loss."""
    with tempfile.TemporaryDirectory() as folder:
        trial = partial(TimedTrial, case, referee)
        harness.run(experiment_for(case, backend), trial=trial, output=f"{folder}/run", quiet=True)


def own_loop(case: Case, rank: int, referee: str) -> None:
    meter = Meter(case, referee)
    # Unlike a trial, a script would take a checkpoint after each of these tiny epochs.
    experiment = experiment_for(case, "auto") | {"min_checkpoint_period": {"batches": case.length}}
    with (
        redirect_stdout(None),
        redirect_stderr(None),
        tempfile.TemporaryDirectory() as folder,
        harness.init(experiment, output=f"{folder}/run") as context,
    ):
        model = context.wrap_model(case.model())
        optimizer = context.wrap_optimizer(case.optimizer(model))
        loader = harness.DataLoader(TensorDataset(*case.data()), case.batch_size * case.ranks)
        for _ in context.epochs():
            for inputs, labels in context.batches(loader):
                meter.tick()
                assert len(inputs) == case.batch_size
                cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                optimizer.zero_grad()


def in_pieces(case: Case, rank: int, referee: str) -> None:
    """Each window's batches are the pieces of one batch."""
    settings = (("micro_batch_size", case.batch_size),)
    cut = replace(case, accumulation=1, pieces=case.accumulation, settings=settings)
    with_harness("auto", cut, rank, referee)


IN_PIECES = "harness, micro-batches"
OWN_LOOP, DROP_IN = "harness.init()", "harness.horovod"
OURS_DEFAULT, OURS_HOROVOD, OURS_TORCH = "harness", "harness, Horovod", "harness, torch"
HOROVOD, DDP, LIMIT = "hvd.DistributedOptimizer", "DDP", "no synchronisation"
BARE = "loop with torch's DataLoader"

CONTENDERS: dict[str, Contender] = {
    OURS_DEFAULT: partial(with_harness, "auto"),
    OURS_HOROVOD: partial(with_harness, "horovod"),
    OURS_TORCH: partial(with_harness, "torch"),
    IN_PIECES: in_pieces,
    OWN_LOOP: own_loop,
    DROP_IN: partial(horovod_script, harness.horovod),
    HOROVOD: partial(horovod_script, horovod.torch),
    DDP: ddp,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    LIMIT: no_synchronisation,
    BARE: with_torch_loader,
}
