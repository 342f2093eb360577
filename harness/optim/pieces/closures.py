"""Closures of which each covers one piece."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from harness import randomness
from harness.optim.closures import HeldClosure, HeldClosures, as_number
from harness.optim.gradients import clone, get_grads, set_grads
from harness.optim.pieces.sync import PieceSync
from harness.optim.pieces.terms import absorb, by_owner, terms_of
from harness.optim.window import GradSum


class PieceClosures(HeldClosures):
    """Every evaluation of a piece has the same dropout, and leaves the buffers alone."""

    _sync: PieceSync

    def forget(self, batch: int) -> None:
        self._held = [held for held in self._held if held.batch.index != batch]

    def evaluate(self, indices: Sequence[int], parameters: Sequence[Tensor]) -> Any:
        sync, loss = self._sync, None
        if not sync.deferring:  # a step between batches
            return super().evaluate(indices, parameters)
        window, before = GradSum(), get_grads(parameters)
        weighted = weight = 0.0
        for _, pieces in groupby(self._held, lambda held: held.batch.index):
            tree = sync.new_tree()
            for held in pieces:
                set_grads(parameters, clone(before))
                loss = self._call_seeded(held)
                sync.contribute(sums := GradSum(), indices)
                if held.batch.piece and sync.weight:
                    terms = terms_of("grads", sums, sync.unit)
                    terms["loss", 0, "sum"] = as_number(0 if loss is None else loss) * sync.weight
                    terms["loss", 0, "weight"] = sync.weight
                    tree.add(held.batch.piece.number, terms)
            total = by_owner(tree.total(None)[0])
            absorb(window, total["grads"], sync.unit, sync.index.parameters)
            weighted += total["loss"][0].get("sum", 0.0)
            weight += total["loss"][0].get("weight", 0.0)
        set_grads(parameters, sync.mean(window, "", indices) or before)
        mean = torch.tensor(weighted, dtype=torch.float64, device="cpu") / weight
        if loss is None:
            return None
        return mean.to(loss) if isinstance(loss, Tensor) else mean.item()

    def _call_seeded(self, held: HeldClosure) -> Any:
        sync = self._sync
        with (
            randomness.preserved(sync.collectives.device),
            nullcontext() if sync.in_piece else sync.evaluating(),
        ):
            sync.seed_for(held.batch)
            return self._call(held)
