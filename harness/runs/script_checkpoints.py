"""Checkpoints whose files a script has written, each under an id that it can ask for again.

They lie in the run's store like any other, with a manifest but no parts. A script may store several
at one batch: the first has the batch's folder, and each later one a folder inside that.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness.errors import StorageError
from harness.runs.files import reason
from harness.runs.folder import RunFolder
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    Fingerprint,
    write_checkpoint,
    write_chunks,
)
from harness.runs.store.run_checkpoints import RunCheckpoints
from harness.runs.store.tensor_file import CHUNK_BYTES

_ENTRIES = "script_checkpoints"


@dataclass(frozen=True)
class ScriptCheckpoint:
    """One set of files that a script has stored."""

    checkpoint: Checkpoint
    id: str
    number: int
    """Rises with each that the run stores."""
    folder: str
    """Within the checkpoint's: empty, or a name with its slash."""
    names: list[str]

    @property
    def location(self) -> str:
        return f"{self.checkpoint.location}/{self.folder}".rstrip("/")

    @property
    def paths(self) -> list[str]:
        """Of its files, within the checkpoint's folder."""
        return [self.folder + name for name in self.names]

    @property
    def entry(self) -> dict[str, Any]:
        """As the manifest has it."""
        return {"id": self.id, "number": self.number, "folder": self.folder, "names": self.names}

    def verify(self) -> None:
        self.checkpoint.verify(*self.paths)

    def is_whole(self) -> bool:
        with suppress(DamagedCheckpoint):
            self.verify()
            return True
        return False


def held_by(checkpoint: Checkpoint) -> list[ScriptCheckpoint]:
    """Oldest first. There are none in a trial's checkpoint."""
    return [ScriptCheckpoint(checkpoint, **each) for each in checkpoint.info.get(_ENTRIES, ())]


def _files_of(stored: list[ScriptCheckpoint]) -> dict[str, Fingerprint]:
    return {path: each.checkpoint.files[path] for each in stored for path in each.paths}


def copy_file(source: str, target: Storage, name: str) -> Fingerprint:
    """`source` is a path or a URL, and `name` may have folders in it."""
    folder, _, last = name.rpartition("/")
    with Storage(os.path.dirname(source)).open(os.path.basename(source)) as file:
        chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
        return write_chunks(target / folder if folder else target, last, chunks)


class ScriptCheckpoints(RunCheckpoints):
    """Nothing is removed before `prune`, because the script may hold any of their ids."""

    @classmethod
    def of(cls, folder: RunFolder) -> ScriptCheckpoints:
        record = folder.record()
        retention = record["config"]["checkpoint_storage"]
        return cls(
            folder.recorded_checkpoints().location,
            folder.path,
            record,
            is_original=True,
            update=folder.update,
            guard=folder.check_is_own,
            keep_latest=retention["save_trial_latest"],
            keep_best=retention["save_trial_best"],
            smaller_is_better=record["config"]["searcher"]["smaller_is_better"],
        )

    def all(self) -> list[ScriptCheckpoint]:
        """In the order in which they were stored, whatever their batches."""
        found = [each for checkpoint in self._readable() for each in held_by(checkpoint)]
        return sorted(found, key=lambda each: each.number)

    def newest(self, on_damage: Callable[[str], None]) -> ScriptCheckpoint | None:
        """The last that was stored, of those that are whole."""
        if not (highest := self.latest(on_damage)):
            return None
        for each in reversed(self.all()):
            if each.checkpoint.batches == highest.batches or each.is_whole():
                return each
        return None

    def add(
        self,
        batches: int,
        id: str,
        files: Mapping[str, str],
        metric: float | None,
        info: Mapping[str, Any],
    ) -> ScriptCheckpoint:
        """Store copies of `files`, which gives the path of each by its name."""
        storage, found = self._folder(batches), self._open(batches)
        # One that is damaged would spoil the new one too.
        earlier = [each for each in held_by(found) if each.is_whole()] if found else []
        number = max((each.number for each in self.all()), default=0) + 1
        folder = f"{id}/" if earlier or MANIFEST in files else ""
        try:
            if not earlier:
                storage.remove(MANIFEST)
                storage.remove_all()  # It is damaged, or a write was cut short.
            written = {
                folder + name: copy_file(path, storage, folder + name)
                for name, path in files.items()
            }
        except OSError as error:
            raise StorageError(
                f"Cannot write checkpoint {storage.location}: {reason(error)}. "
                "Earlier checkpoints are intact: mend the storage, then resume the run."
            ) from None
        entry = {"id": id, "number": number, "folder": folder, "names": sorted(files)}
        entries = [*(each.entry for each in earlier), entry]
        self._damaged.discard(batches)
        self._publish(batches, metric, {**info, _ENTRIES: entries}, _files_of(earlier) | written)
        self._update(checkpoint=storage.location)
        return held_by(Checkpoint(storage))[-1]

    def score(self, batches: int, metric: float) -> None:
        """A script may validate after it has stored the weights."""
        if checkpoint := self._open(batches):
            self._publish(batches, metric, checkpoint.info, checkpoint.files)

    def delete(self, stored: ScriptCheckpoint) -> None:
        checkpoint = stored.checkpoint
        if others := [each for each in held_by(checkpoint) if each.id != stored.id]:
            info = checkpoint.info | {_ENTRIES: [each.entry for each in others]}
            self._publish(checkpoint.batches, checkpoint.metric, info, _files_of(others))
            for path in stored.paths:
                self._folder(checkpoint.batches).remove(path)
            return
        # The record goes first, or a crash would leave it naming a checkpoint that is missing.
        rest = [each.checkpoint for each in self.all() if each.id != stored.id]
        self._update(checkpoint=rest[-1].location if rest else None)
        self._note_best_of(rest)
        self._folder(checkpoint.batches).remove(MANIFEST)
        self._folder(checkpoint.batches).remove_all()

    def prune(self) -> None:
        """Keep the latest and the best. If batches did not rise, which those are is not known."""
        batches = [each.checkpoint.batches for each in self.all()]
        if batches and batches[-1] == max(batches):
            self._prune(newest=batches[-1])

    def _publish(
        self,
        batches: int,
        metric: float | None,
        info: Mapping[str, Any],
        files: Mapping[str, Fingerprint],
    ) -> None:
        header = {"batches": batches, "metric": metric, "info": info, "start": self._starts[-1]}
        write_checkpoint(self._folder(batches), {}, header, lambda *_: False, files)
        self._note_best_of(self._readable())

    def _note_best_of(self, checkpoints: list[Checkpoint]) -> None:
        self._note_best(*next(iter(self._ranked(checkpoints)), (None, None)))
