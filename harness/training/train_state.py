"""How far a run has got. Equal on all ranks, and stored in each checkpoint."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Position(NamedTuple):
    """What the trial is told: the batch that is being trained, or between batches the last one."""

    batch: int = 0
    epoch: int = 0
    starts_epoch: bool = True
    ends_epoch: bool = False


@dataclass
class TrainState:
    """`batches` is the run's one batch counter."""

    batches: int = 0
    epoch: int = 0
    batches_in_epoch: int = 0
    position: Position = field(default_factory=Position)
    validated_at: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    best_metric: float | None = None
    plateau_level: float | None = None
    validations_on_plateau: int = 0
    stopped_under: str | None = None
    """The `max_length` under which the run chose to stop. A longer one lets it go on."""
    metric_rows: int = 0

    def begin_epoch(self) -> None:
        self.position = self.position._replace(epoch=self.epoch)

    def begin_batch(self, ends_epoch: bool) -> None:
        self.position = Position(self.batches, self.epoch, not self.batches_in_epoch, ends_epoch)

    def end_batch(self) -> None:
        self.batches += 1
        self.epoch += self.position.ends_epoch
        self.batches_in_epoch = 0 if self.position.ends_epoch else self.batches_in_epoch + 1

    def cut_epoch_short(self) -> None:
        self.epoch, self.batches_in_epoch = self.epoch + 1, 0

    def seek(self, batches: int, batches_per_epoch: int | None) -> None:
        self.batches = batches
        self.epoch, self.batches_in_epoch = divmod(batches, batches_per_epoch or batches + 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "milestones": {key: getattr(self, name) for key, name in _STORED.items()},
            "position": dict(zip(_STORED_POSITION, self.position, strict=True)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, name in _STORED.items():
            setattr(self, name, state["milestones"][key])
        self.position = Position(*(state["position"][key] for key in _STORED_POSITION))


# A checkpoint's keys, and the fields that they hold. The keys must never change.
_STORED = {
    "batches": "batches",
    "epoch": "epoch",
    "batches_in_epoch": "batches_in_epoch",
    "validated_at": "validated_at",
    "metrics": "metrics",
    "best_metric": "best_metric",
    "plateau_level": "plateau_level",
    "validations_on_plateau": "validations_on_plateau",
    "stopped_under": "stopped_under",
    "metric_rows": "metric_rows",
}
_STORED_POSITION = ("batch", "epoch", "starts_epoch", "ends_epoch")
