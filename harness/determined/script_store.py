"""Finds and stores a Core API script's checkpoints by the ids that it knows them by."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.determined.origin import locate
from harness.errors import HarnessError, UsageError
from harness.runs import RunFolder
from harness.runs.checkpoints import open_checkpoint
from harness.runs.files import from_strict_json, reason
from harness.runs.folder import RECORD_FILE
from harness.runs.script_checkpoints import (
    ScriptCheckpoint,
    ScriptCheckpoints,
    copy_file,
    held_by,
)
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import MANIFEST
from harness.training.run_state import RunState

METADATA = "metadata.json"


def is_determined_checkpoint(location: str) -> bool:
    """Whether this is a checkpoint's folder as Determined lays one out."""
    names = Storage(location).names()
    return METADATA in names and MANIFEST not in names


def read_metadata(location: str) -> dict[str, Any]:
    try:
        return dict(from_strict_json(json.loads(Storage(location).read(METADATA))))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {location}/{METADATA}: {reason(error)}.") from None


class ScriptStore:
    """A script's checkpoints, by id.

    An id may be one of this run or of a run beside it, the UUID of a checkpoint that Determined
    wrote, or a path.
    """

    def __init__(
        self, run: RunState, folder: RunFolder, scratch: Callable[[], Path], trial_id: int
    ) -> None:
        self._run, self._folder, self._scratch, self._trial_id = run, folder, scratch, trial_id
        self.mirror: str | None = None
        """`core.init`'s `checkpoint_storage`. It gets a copy of each checkpoint, under its id."""

    def add(
        self,
        storage_id: str,
        steps: int,
        files: dict[str, str],
        metadata: dict[str, Any],
        metric: float | None,
        **info: Any,
    ) -> str:
        job, ranks = self._run.job, self._run.collectives
        info |= {"config": job.config.model_dump(mode="json"), "project": str(job.project)}
        info |= {"seed": job.seed, "trial_id": self._trial_id}
        info |= {"ranks": ranks.size, "backend": ranks.name}
        (file := self._scratch() / METADATA).write_text(json.dumps(metadata, indent=2))
        files = files | {METADATA: str(file)}
        stored = self._own.add(steps, storage_id, files, metric, info)
        if stored.folder and MANIFEST not in files:
            self._run.notify(
                "The script has stored several checkpoints with one steps_completed. All but the "
                "first are in folders inside that batch's, named by their ids."
            )
        for name, path in files.items() if self.mirror else ():
            copy_file(path, Storage(str(self.mirror)) / storage_id, name)
        return stored.location

    def score(self, steps: int, metric: float) -> None:
        self._own.score(steps, metric)

    def prune(self) -> None:
        self._own.prune()

    def fetch(self, storage_id: str) -> tuple[Path, list[str]]:
        """A folder on this machine, and the names of the checkpoint's files in it."""
        if isinstance(found := self._find(storage_id), str):
            location, names = found, Storage(found).files()
        else:
            found.verify()
            location, names = found.location, found.names
        if "://" not in location:
            return Path(location), names
        folder = tempfile.mkdtemp(dir=self._scratch())
        for name in names:
            copy_file(f"{location}/{name}", Storage(folder), name)
        return Path(folder), names

    def metadata(self, storage_id: str) -> dict[str, Any]:
        found = self._find(storage_id)
        return read_metadata(found if isinstance(found, str) else found.location)

    def delete(self, storage_id: str) -> None:
        if not (found := _by_id(self._own, storage_id)):
            raise HarnessError(f"Cannot delete {storage_id}: it is not a checkpoint of this run.")
        self._own.delete(found)
        if self.mirror:
            (Storage(self.mirror) / found.id).remove_all()

    @cached_property
    def _own(self) -> ScriptCheckpoints:
        return ScriptCheckpoints.of(self._folder)

    def _find(self, storage_id: str) -> ScriptCheckpoint | str:
        if found := _by_id(self._own, storage_id):
            return found
        is_path = "/" in storage_id
        if self.mirror and not is_path:
            location = (Storage(self.mirror) / storage_id).location
            if is_determined_checkpoint(location):
                return location
        for record in () if is_path else self._folder.path.parent.glob(f"*/{RECORD_FILE}"):
            with suppress(HarnessError):  # A damaged neighbour is no concern of this run.
                if found := _by_id(ScriptCheckpoints.of(RunFolder(record.parent)), storage_id):
                    return found
        if is_determined_checkpoint(location := locate(storage_id, [Path.cwd()])):
            return location
        checkpoint = open_checkpoint(location, notify=self._run.notify)
        return next(reversed(held_by(checkpoint)), checkpoint.location)


def _by_id(store: ScriptCheckpoints, storage_id: str) -> ScriptCheckpoint | None:
    return next((each for each in store.all() if each.id == storage_id), None)
