"""One run's checkpoints, checked against what its record says should be there."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import StorageError, UsageError
from harness.runs.files import reason, writing
from harness.runs.locations import CHECKPOINTS, Record, batch_of, recorded_best
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint
from harness.runs.store.encoding import Snapshot
from harness.runs.store.store import KEEP, CheckpointStore


class CheckpointsMissing(StorageError, UsageError):
    """A run has recorded a checkpoint, and none is found."""


class RunCheckpoints(CheckpointStore):
    """Reports recorded checkpoints that are gone, and ignores those of another folder.

    A copy of a run's folder names the same store as its original. To tell their checkpoints apart,
    each start of a run adds a random token to its record, and to the manifests that it writes.
    """

    def __init__(
        self,
        location: str,
        folder: Path,
        record: Record,
        *,
        is_original: bool,
        update: Callable[..., None] = lambda **fields: None,
        **options: Any,
    ) -> None:
        super().__init__(location, **options)
        self._run, self._record, self._update = folder, record, update
        self._starts: list[str | None] = [None, *record.get("starts", [])]
        inside = folder / CHECKPOINTS
        self._is_outside = self.location != str(inside) or inside.is_symlink()
        self._is_original = is_original
        self.recorded = batch_of(record.get("checkpoint"))

    @cached_property
    def is_shared(self) -> bool:
        """Whether the location is another folder's, and so may only be read."""
        return self._is_outside and (not self._is_original or bool(self._foreign()))

    def latest(self, on_damage: Callable[[str], None] = warnings.warn) -> Checkpoint | None:
        found, recorded = super().latest(on_damage), self.recorded
        if recorded is None or recorded in self._damaged:
            return found
        if found is None:
            raise self.all_missing([self])
        if found.batches < recorded:
            self._damaged.add(recorded)
            on_damage(f"{self.loss_of(recorded)} Using the one at batch {found.batches} instead.")
        return found

    def loss_of(self, batches: int) -> str | None:
        """Why that checkpoint cannot be opened, or None if it can."""
        folder = self._folder(batches)
        if batches not in self._folders():
            why = ": the run that this folder is a copy of may have removed it" * self.is_shared
            return f"Checkpoint {folder.location} is missing{why}."
        try:
            Checkpoint(folder)
        except DamagedCheckpoint as damage:
            return str(damage)
        return None

    def all_missing(self, searched: Sequence[RunCheckpoints]) -> CheckpointsMissing:
        lines = [f"{self._run} recorded a checkpoint at batch {self.recorded}, but none is found:"]
        lines += [f"  {each.location} {each.contents()}" for each in searched]
        return CheckpointsMissing("\n".join([*lines, f"Nothing was changed. {self._remedy()}"]))

    def contents(self) -> str:
        """What is there in place of a checkpoint."""
        if self.is_shared and self._foreign(after=self.recorded):
            return "belongs to the run that this folder is a copy of, which has trained on since"
        if names := [f"batch-{batches:09d}" for batches in self._folders()]:
            return f"has no {MANIFEST} in {', '.join(names[-3:])}"
        return "holds no checkpoint" if self._root.names() else "does not exist, or is empty"

    def copy_to(self, location: str) -> None:
        """Those that are damaged stay behind. A link at `location` gives way to the copies."""
        is_link = os.path.islink(location)
        target = Storage(f"{location}.tmp" if is_link else location)
        try:
            for checkpoint in self._readable():
                with suppress(DamagedCheckpoint):
                    checkpoint.copy_to(target / checkpoint.location.rpartition("/")[2])
            if is_link:
                os.makedirs(target.location, exist_ok=True)
                os.unlink(location)
                os.rename(target.location, location)
        except Exception as error:  # Each file system has exceptions of its own.
            with suppress(Exception):
                target.remove_all()
            raise UsageError(
                f"{self._run} is a copy, and its checkpoints cannot be copied from "
                f"{self.location} to {location}: {reason(error)}."
            ) from None

    def _remedy(self) -> str:
        return f"Restore a checkpoint there, or remove {self._run} to start over."

    def _write(self, snapshots: dict[str, Snapshot], header: dict[str, Any]) -> None:
        self._root.guard()
        if self.is_shared or (self._is_outside and self._foreign()):
            raise StorageError(
                f"{self.location} is in use by a copy of {self._run}. "
                "Resume this run, and it gets storage of its own."
            )
        self._protect_damaged_best(before=header["batches"])
        super()._write(snapshots, header | {"start": self._starts[-1]})
        self.recorded = header["batches"]

    def _protect_damaged_best(self, before: int) -> None:
        """Its weights may be intact, and training will not make them again."""
        best = recorded_best(self._record)
        if best is None or best >= before or best not in self._folders():
            return
        if loss := self.loss_of(best):
            with writing((folder := self._folder(best)).location):
                folder.publish(KEEP, f"{loss} It was the run's best.\n".encode())

    def _note_best(self, batches: int | None, metric: float | None) -> None:
        location = None if batches is None else self._folder(batches).location
        best = {"best_checkpoint": location, "best_checkpoint_metric": metric}
        if any(self._record.get(key) != value for key, value in best.items()):
            self._update(**best)
            self._record = self._record | best

    def _folders(self) -> list[int]:
        if not self.is_shared:
            return super()._folders()
        foreign = self._foreign(after=-1 if self.recorded is None else self.recorded)
        return [batches for batches in super()._folders() if batches not in foreign]

    def _foreign(self, after: int | None = None) -> set[int]:
        """Those with a token that the record lacks, and all that come `after` a batch."""
        return {
            batches
            for batches in super()._folders()
            if (after is not None and batches > after)
            or ((checkpoint := self._open(batches)) and checkpoint.start not in self._starts)
        }
