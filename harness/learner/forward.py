"""The one part of a batch that the ranks share out: the model's forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness import randomness
from harness.errors import HarnessError
from harness.torch_internals import tree_leaves, tree_map_only
from harness.training.data.batches import batch_length, cut, digest
from harness.training.data.from_fastai import rows_of
from harness.training.run_state import RunState

_PARTED = (
    "the ranks' random generators have parted in batch {batch}, so they would mix and augment it "
    "differently. A callback must draw the same random numbers on every rank; for one rank's own, "
    "use a `torch.Generator`."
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


class _Outline(NamedTuple):
    """What one rank's forward pass was given, and what it gave."""

    rows: int
    """With a stand-in, where the rank has none of its own."""
    shapes: list[tuple[int, ...]]
    generator: bytes


class SharedForward:
    """Runs a model on this rank's rows of a batch, and returns its output for all of the rows.

    `samples` is the size of the batch as it was loaded; a callback may have changed it since.
    """

    def __init__(self, run: RunState, samples: int, seed: int) -> None:
        self._run, self._collectives, self._seed = run, run.collectives, seed
        ranks = run.collectives.size
        self._shares = [len(cut(samples, [1] * ranks, rank)) for rank in range(ranks)]

    def __call__(self, model: Callable[..., Any], *args: Any, **options: Any) -> Any:
        length = batch_length(args or options)
        own = cut(length, self._shares, self._collectives.rank)
        given = own or range(1)
        with self._own_generators():
            output = model(*rows_of(args, given, length), **rows_of(options, given, length))
        shapes = [tuple(each.shape) for each in tree_leaves(output) if isinstance(each, Tensor)]
        outline = _Outline(len(given), shapes, digest(torch.get_rng_state()))
        outlines = self._collectives.allgather_object(outline)
        if len({each.generator for each in outlines}) > 1:
            raise HarnessError(_PARTED.format(batch=self._run.progress.batches))
        if not shapes or len({len(each.shapes) for each in outlines}) > 1:
            raise _refusal(outlines)
        places = iter(range(len(shapes)))
        return tree_map_only(
            Tensor, lambda part: self._whole(part, next(places), outlines, len(own), length), output
        )

    def _whole(
        self, part: Tensor, place: int, outlines: Sequence[_Outline], own: int, length: int
    ) -> Tensor:
        plain, engine = part.as_subclass(Tensor), self._run.engine
        layouts = {_layout(each.shapes[place], each.rows) for each in outlines}
        layout = layouts.pop() if len(layouts) == 1 else None
        if not (layout and layout[0] == 1) and self._is_equal_everywhere(plain):
            return part  # It does not depend on the samples, as a learnt temperature does not.
        if layout:
            return engine.all_gather(plain[: own * layout[0]]).as_subclass(type(part))
        if any(each.shapes[place] for each in outlines):
            raise _refusal(outlines)
        self._run.agreement.tell("averaged output", _AVERAGED)
        return engine.all_gather(plain.expand(own), of_samples=False).sum() / length

    def _is_equal_everywhere(self, tensor: Tensor) -> bool:
        return len(set(self._collectives.allgather_object((tensor.shape, digest(tensor))))) == 1

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Dropout differs by rank, and must not move the generators that the callbacks share."""
        device = self._collectives.device
        shared = randomness.get_torch_state(device)
        seed = randomness.derive(self._seed, self._collectives.rank)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        try:
            yield
        finally:
            randomness.set_torch_state(shared, device)


def _layout(shape: tuple[int, ...], samples: int) -> tuple[int, ...] | None:
    """Its rows for each sample, and its other sizes. None if the samples do not come first."""
    if not shape or shape[0] % samples:
        return None
    is_elsewhere = shape[0] != samples and samples in shape[1:-1]
    return None if is_elsewhere else (shape[0] // samples, *shape[1:])


def _refusal(outlines: Sequence[_Outline]) -> HarnessError:
    rows = " and ".join(str(each.rows) for each in outlines[:2])
    shapes = " and ".join(str([list(shape) for shape in each.shapes[:4]]) for each in outlines[:2])
    return HarnessError(_NO_ROWS.format(rows=rows, shapes=shapes))
