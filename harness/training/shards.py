"""A sharded optimizer is stored as if it were whole, though no rank ever holds all of it."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harness.collectives import Collectives
from harness.optim import Engine, to_host
from harness.runs.store.encoding import Placeholder, encode, outline
from harness.runs.store.tensor_file import Source
from harness.runs.store.transfer import Collection, placeholders_in
from harness.torch_internals import uncompiled_name
from optimizer_registry import RecipeError, Setup

State = dict[str, Any]


def merge(
    engine: Engine,
    collectives: Collectives,
    collection: Collection,
    shards: Mapping[str, State],
    shared: State,
) -> None:
    """Complete the engine's `shared` state on rank 0, with placeholders for others' tensors."""
    for name, setup in _sharded(engine).items():
        family = setup.family
        sizes = [len(list(group)) for group in family.parameter_lists()]
        common, entries = family.split_state(shards[name], sizes)
        commons = collectives.gather_object(to_host(common))  # whose values are compared
        ranks = collection.gather(encode(entries, f"rank-{collectives.rank}"))
        if commons and ranks:
            others = [
                family.join_state(common, outline(each.tree, each.tensors)[0])
                for common, each in zip(commons[1:], ranks[1:], strict=True)
            ]
            shared["optimizers"][name]["state"] = setup.merge_shards([shards[name], *others])


def copy_averages(
    engine: Engine, collectives: Collectives, collection: Collection
) -> dict[Tensor, Source]:
    """Each rank copies the averaged weights of its share. Rank 0 gets the others', by parameter."""
    found: dict[Tensor, Source] = {}
    for setup in _sharded(engine).values():
        if setup.family.has_evaluation_weights:
            shares = [
                [p for p in share if p.requires_grad and p.layout is torch.strided]
                for share in setup.shares
            ]
            own = encode(shares[collectives.rank] if collectives.rank else [], "average").copied()
            ranks = collection.gather(own) or []
            for share, copies in zip(shares[1:], ranks[1:], strict=False):
                # One that is stored as raw bytes is left to rank 0.
                pairs = zip(share, copies.tree, strict=True)
                found |= {p: copies.tensors[n["name"]] for p, n in pairs if "dtype" not in n}
    return found


def of_others(engine: Engine, rank: int, shared: State) -> set[Placeholder]:
    """In the outline of the engine's `shared` state, the tensors of other ranks' shares."""
    numbers = {uncompiled_name(name): number for number, name in enumerate(shared["names"])}
    number_of = {p: numbers.get(uncompiled_name(n)) for n, p in engine.named_parameters().items()}
    others, needed = [], dict(shared["optimizers"])
    for name, setup in _sharded(engine).items():
        # If the state does not fit, loading it will say so.
        with suppress(RecipeError, LookupError):
            stored = needed[name]
            # The first release did not list a sharded optimizer's parameters.
            built = [[number_of[p] for p in group] for group in setup.parameter_lists()]
            groups = stored.get("whole_groups") or stored["groups"] or built
            common, entries = setup.family.split_state(stored["state"], list(map(len, groups)))
            own = {number_of[parameter] for parameter in setup.shares[rank]}
            pairs = list(zip(chain(*groups), chain(*entries), strict=True))
            others += [entry for number, entry in pairs if number not in own]
            kept = common, [entry for number, entry in pairs if number in own]
            needed[name] = stored | {"state": kept}
    return placeholders_in(others) - placeholders_in(shared | {"optimizers": needed})


def _sharded(engine: Engine) -> dict[str, Setup]:
    return {o.name: o.setup for o in engine.optimizers if o.setup and len(o.setup.shares) > 1}
