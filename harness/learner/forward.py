"""The one part of a batch that the ranks share out: the model's forward pass."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness import randomness
from harness.errors import HarnessError
from harness.torch_internals import tree_leaves, tree_map_only
from harness.training.data.batches import batch_length, cut, digest
from harness.training.data.from_fastai import rows_of
from harness.training.run_state import RunState

_DIVERGED = (
    "the ranks' random generators have parted in batch {batch}, so they would mix and augment it "
    "differently. A callback must draw the same random numbers on every rank; for one rank's own, "
    "use a `torch.Generator`."
)
_DIVERGED_BESIDE_TORCH = (
    "some ranks have drawn from Python's or numpy's generator and others not, so they may have "
    "augmented a batch differently. All go on from rank 0's state. For one rank's own numbers, use "
    "a `random.Random` or `np.random.default_rng`."
)
_NO_ROWS = (
    "the model's output cannot be put together from the ranks: for {rows} samples, its tensors "
    "have the shapes {shapes}. Return tensors, in tuples, lists or dicts, that have the samples in "
    "their first dimension and are otherwise of one size."
)
_AVERAGED = (
    "the model returns a single number, which is averaged over the ranks by their samples. Unless "
    "it is a mean over the samples, the result is not that of the Learner alone. Compute it in the "
    "`loss_func`, which sees the whole batch."
)
_OTHER_LOSSES = (
    "the ranks' losses differ, and are averaged by their samples. If a term comes from a hook or "
    "from an attribute of the model, it sees one rank's share, and is right only as a mean over "
    "the samples: return it from the model. Otherwise the ranks have different targets: seed any "
    "generator that a transform or a callback has of its own."
)


class _ForwardInfo(NamedTuple):
    """What one rank's forward pass was given, and what it gave."""

    rows: int
    """A rank with no samples of its own runs on one repeated sample, which counts here."""
    shapes: list[tuple[int, ...]]
    torch_generator: bytes
    other_generators: tuple[bytes, bytes]
    """Before the pass and after it."""


class SharedForward:
    """Runs a model on this rank's rows of a batch, and returns its output for all of the rows.

    `samples` is the size of the batch as it was loaded; a callback may have changed it since.
    `ndims` outlasts the batch, and has the dimensions of each output for more than one sample.
    """

    def __init__(self, run: RunState, samples: int, seed: int, ndims: list[int]) -> None:
        self._run, self._collectives, self._seed, self._ndims = run, run.collectives, seed, ndims
        ranks = run.collectives.size
        self._shares = [len(cut(samples, [1] * ranks, rank)) for rank in range(ranks)]

    def __call__(self, model: Callable[..., Any], *args: Any, **options: Any) -> Any:
        length = batch_length(args or options)
        own = cut(length, self._shares, self._collectives.rank)
        given, before = own or range(1), _other_generators()
        with self._own_generators(), self._shared_statistics(len(own)):
            output = model(*rows_of(args, given, length), **rows_of(options, given, length))
        shapes = [tuple(each.shape) for each in tree_leaves(output) if isinstance(each, Tensor)]
        generators = digest(torch.get_rng_state()), (before, _other_generators())
        infos = self._collectives.allgather_object(_ForwardInfo(len(given), shapes, *generators))
        self._keep_generators_equal(infos)
        if not shapes or len({len(each.shapes) for each in infos}) > 1:
            raise _refusal(infos)
        if length > 1:
            infos = self._unsqueezed(infos)
        places = iter(range(len(shapes)))
        return tree_map_only(
            Tensor, lambda part: self._whole(part, next(places), infos, len(own), length), output
        )

    def agreed_loss(self, loss: Tensor, loss_grad: Tensor) -> Tensor:
        """One loss for all ranks, or callbacks would stop them at different times."""
        own = [each.detach().mean().item() for each in (loss, loss_grad)]
        losses, shares = np.array(self._collectives.allgather_object(own)), np.array(self._shares)
        if not np.allclose(losses, losses[0], rtol=1e-4, equal_nan=True):  # beyond rounding
            self._run.agreement.tell("other losses", _OTHER_LOSSES)
        if loss.ndim or (losses[:, 0] == losses[0, 0]).all():
            return loss
        return torch.full_like(loss, np.average(losses[shares > 0, 0], weights=shares[shares > 0]))

    def _keep_generators_equal(self, infos: Sequence[_ForwardInfo]) -> None:
        if len({each.torch_generator for each in infos}) > 1:
            raise HarnessError(_DIVERGED.format(batch=self._run.progress.batches))
        before, after = map(set, zip(*(each.other_generators for each in infos), strict=True))
        if len(before) > 1:  # It may be harmless: a logger's thread draws these to time a retry.
            self._run.agreement.tell("parted", _DIVERGED_BESIDE_TORCH)
        if len(after) > 1:  # as also when the model draws from them for each of its samples
            randomness.set_state(self._collectives.broadcast_object(randomness.get_state()))

    def _unsqueezed(self, infos: Sequence[_ForwardInfo]) -> list[_ForwardInfo]:
        """A model's `squeeze()` takes the samples' dimension from a rank that has only one."""
        if several := [each for each in infos if each.rows > 1]:
            self._ndims[:] = map(len, several[0].shapes)

        def restored(info: _ForwardInfo) -> _ForwardInfo:
            if info.rows > 1 or len(info.shapes) != len(self._ndims):
                return info
            pairs = zip(info.shapes, self._ndims, strict=True)
            shapes = [(1, *shape) if len(shape) == ndim - 1 else shape for shape, ndim in pairs]
            return info._replace(shapes=shapes)

        return [restored(each) for each in infos]

    def _whole(
        self, part: Tensor, place: int, infos: Sequence[_ForwardInfo], own: int, length: int
    ) -> Tensor:
        shape, engine = infos[self._collectives.rank].shapes[place], self._run.engine
        plain = part.as_subclass(Tensor).reshape(shape)
        layouts = {_layout(each.shapes[place], each.rows) for each in infos}
        layout = layouts.pop() if len(layouts) == 1 else None
        if not (layout and layout[0] == 1) and self._is_equal_everywhere(plain):
            return part  # It does not depend on the samples, as a learnt temperature does not.
        if layout:
            return engine.all_gather(plain[: own * layout[0]]).as_subclass(type(part))
        if any(each.shapes[place] for each in infos):
            raise _refusal(infos)
        self._run.agreement.tell("averaged output", _AVERAGED)
        return engine.all_gather(plain.expand(own), of_samples=False).sum() / length

    def _is_equal_everywhere(self, tensor: Tensor) -> bool:
        return len(set(self._collectives.allgather_object((tensor.shape, digest(tensor))))) == 1

    @contextmanager
    def _shared_statistics(self, samples: int) -> Iterator[None]:
        """BatchNorm takes its statistics over all ranks, leaving out any repeated sample.

        A layer without running statistics does so in validation too.
        """
        libraries, is_training = self._run.libraries, self._run.samples is not None
        on_share = nullcontext() if is_training else libraries.on_share(samples)
        with libraries.sharing_statistics(), on_share:
            yield

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Dropout differs by rank, and must not move the generators that the callbacks share.

        Python's and numpy's stay shared, so that all ranks skip the same layers.
        """
        device = self._collectives.device
        shared = randomness.get_torch_state(device)
        randomness.seed_torch(randomness.derive(self._seed, self._collectives.rank), device)
        try:
            yield
        finally:
            randomness.set_torch_state(shared, device)


def _other_generators() -> bytes:
    return digest([np.array(random.getstate()[1]), np.random.get_state()])


def _layout(shape: tuple[int, ...], samples: int) -> tuple[int, ...] | None:
    """Its rows for each sample, and its other sizes. None if the samples do not come first."""
    if not shape or shape[0] % samples:
        return None
    is_elsewhere = shape[0] != samples and samples in shape[1:-1]
    return None if is_elsewhere else (shape[0] // samples, *shape[1:])


def _refusal(infos: Sequence[_ForwardInfo]) -> HarnessError:
    rows = " and ".join(str(each.rows) for each in infos[:2])
    shapes = " and ".join(str([list(shape) for shape in each.shapes[:4]]) for each in infos[:2])
    return HarnessError(_NO_ROWS.format(rows=rows, shapes=shapes))
