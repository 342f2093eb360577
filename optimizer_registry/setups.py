"""An assembled optimizer, with what a training loop has to tell it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optimizer_registry.families import family_of, hypers
from optimizer_registry.families.state import State, is_data, plain
from optimizer_registry.grouping import Freezer, Selection
from optimizer_registry.parameters import size_of
from optimizer_registry.schedules import Schedules
from optimizer_registry.sharding import Shard
from optimizer_registry.spec import OptimizerSpec
from optimizer_registry.timeline import StepsAt, Timeline


@dataclass(frozen=True)
class GroupSummary:
    """One parameter group, as `Setup.describe` reports it."""

    name: str
    tensors: int
    parameters: int
    arguments: dict[str, Any]
    recipe: str


class Setup:
    """An optimizer with its schedules and freezing. `assemble` makes one.

    `groups` are the optimizer's own, in order, with the parameters of all ranks.

    Under the `sam` wrapper, call `backward()` and then `step(closure)`. With `assemble(shard=)`,
    `shares` lists every rank's parameters: send each share to the other ranks after a step, and
    after `family.eval()` and `family.train()`.
    """

    def __init__(
        self,
        spec: OptimizerSpec,
        optimizer: Any,
        groups: Sequence[Selection],
        freezer: Freezer,
        owners: Mapping[Tensor, int] | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.optimizer = optimizer
        self.family = family_of(optimizer)
        self._groups, self._freezer = groups, freezer
        self._spec = spec
        self._shard = None
        rank, ranks = shard
        if owners is not None:
            by_group = [[owners[tensor] for tensor in group.tensors] for group in groups]
            self._shard = Shard(self.family, by_group, rank)
        self.shares: list[list[Tensor]] = [[] for _ in range(ranks)]
        """The parameters that each rank updates."""
        for tensor in self.parameters():
            self.shares[owners[tensor] if owners else 0].append(tensor)
        undecayed = [
            place
            for place, group in enumerate(groups)
            if not group.decays or hypers.read(group.args, "wd") == 0
        ]
        self._schedules = Schedules(spec.schedule, self.family, undecayed)
        self._first_values = [_settings(group) for group in self.family.param_groups]

    def parameters(self) -> list[Tensor]:
        """All that the optimizer covers, on any rank."""
        if self._shard is None:
            return self.family.parameters()
        return [tensor for group in self._groups for tensor in group.tensors]

    def parameter_lists(self) -> list[list[Tensor]]:
        """Each group's parameters as it was built, on any rank."""
        return [list(group.tensors) for group in self._groups]

    def start(self, total_steps: int | None, steps_at: StepsAt | None = None) -> None:
        """Set the first step's values. Call this before training and before loading any state.

        `steps_at(unit, n)` is the number of steps done after n epochs, batches or records.
        """
        self._schedules.start(Timeline(total_steps, steps_at))

    def on_epoch(self, epoch: int) -> None:
        """Freeze and thaw parameters for the epoch that is about to start."""
        self._freezer.apply(epoch)

    def after_step(self) -> None:
        """Set the next step's values."""
        self._schedules.advance()

    def on_validation(
        self,
        metrics: Mapping[str, Any],
        default_metric: str = "loss",
        smaller_is_better: bool = True,
    ) -> None:
        """Show a validation's metrics to the plateau schedules."""
        self._schedules.on_validation(metrics, default_metric, smaller_is_better)

    def current_values(self) -> dict[str, float]:
        """The rate and whatever is scheduled: the largest, and each group's where they differ."""
        groups, current = self.family.param_groups, {}
        for name in dict.fromkeys(["lr", *self._schedules.names]):
            largest: dict[str, float] = {}
            for place, group in enumerate(groups):
                if isinstance(value := hypers.read(group, name), int | float):
                    label = self._groups[place].name if place < len(self._groups) else "added"
                    largest[label] = float(max(value, largest.get(label, value)))
            if largest:
                current[name] = max(largest.values())
            if len(set(largest.values())) > 1:
                current.update({f"{name}/{label}": value for label, value in largest.items()})
        return current

    def state_dict(self) -> State:
        """The schedules' state. The optimizer's own is `family.state_dict()`."""
        return self._schedules.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._schedules.load_state_dict(state)

    def export_shard(self) -> State:
        """This rank's part of the optimizer's state."""
        return self.family.state_dict()

    def merge_shards(self, shards: Sequence[State]) -> State:
        """The state that the optimizer would have without sharding, from every rank's part."""
        if len(shards) != len(self.shares):
            raise ValueError(f"expected the shards of {len(self.shares)} ranks, got {len(shards)}")
        return self._shard.merge(shards) if self._shard else shards[0]

    def load_merged(self, state: State) -> None:
        """Load this rank's part of a whole optimizer's state."""
        self._shard.load(state) if self._shard else self.family.load_state_dict(state)

    def describe(self) -> list[GroupSummary]:
        """Each group as it was built, with the arguments that the spec sets or schedules."""
        return [
            GroupSummary(
                name=self._label(group),
                tensors=len(group.members),
                parameters=sum(map(size_of, group.tensors)),
                arguments=self._arguments(group, values),
                recipe=group.call.recipe.name,
            )
            for group, values in zip(self._groups, self._first_values, strict=True)
        ]

    @staticmethod
    def _label(group: Selection) -> str:
        frozen = not any(tensor.requires_grad for tensor in group.tensors)
        details = ", ".join(filter(None, [group.detail, "frozen" * frozen]))
        return f"{group.name} ({details})" if details else group.name

    def _arguments(self, group: Selection, values: dict[str, Any]) -> dict[str, Any]:
        call = group.call
        mentioned = ["lr", *call.args, *call.core.args, *group.args, *self._spec.schedule]
        places = [hypers.locate(values, name) for name in (*mentioned, "wd")]
        return {place[0]: values[place[0]] for place in places if place}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: hypers.read(group, key) for key in group if key != "params"}
    return {key: plain(value) for key, value in values.items() if is_data(value)}
