"""The checkpoints of one run: written in the background, found again, and pruned."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from harness.collectives.base import CollectiveError
from harness.errors import StorageError
from harness.runs.files import reason, to_strict_json
from harness.runs.locations import CHECKPOINT_NAME
from harness.runs.lock import FolderLost
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    write_checkpoint,
)
from harness.runs.store.encoding import Snapshot, encode
from harness.runs.store.frozen import FrozenFiles

KEEP = "KEEP"
"""A file that protects what is left of a checkpoint with no manifest."""
_MOST_COPIED_FROM_OTHER_RANKS = 16 << 20


class CheckpointStore:
    """Any number of processes may read a store, but only one may save to it."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        keep_latest: int = 2,
        keep_best: int = 1,
        smaller_is_better: bool = True,
        guard: Callable[[], None] = lambda: None,
    ) -> None:
        self._root = Storage(location, guard)
        self.location = self._root.location
        self._keep_latest = max(keep_latest, 1)  # A run can always be resumed.
        self._keep_best = keep_best
        self._sign = 1 if smaller_is_better else -1
        self._damaged: set[int] = set()
        self._frozen = FrozenFiles(self._readable)
        self._writer: threading.Thread | None = None
        self._failure: BaseException | None = None

    def save(
        self,
        batches: int,
        parts: Mapping[str, Any],
        *,
        metric: float | None,
        info: Mapping[str, Any],
        on_stored: Callable[[str], None] | None = None,
    ) -> str:
        """Copy `parts` in memory, and return where they will be once written.

        The previous write is awaited first, so that there is never more than one copy. If other
        ranks hold much of the state, nothing is copied, and it is written before this returns.
        `on_stored` is called from the writing thread, before older checkpoints are removed.
        """
        self.wait()
        snapshots = {
            name: part if isinstance(part, Snapshot) else encode(part, name)
            for name, part in parts.items()
        }
        header = {"batches": batches, "metric": metric, "info": to_strict_json(info)}
        remote = sum(tensor.spec.nbytes for each in snapshots.values() for tensor in each.remote)
        if is_written := remote > _MOST_COPIED_FROM_OTHER_RANKS:
            self._write(snapshots, header)
        copies = None if is_written else {name: each.copied() for name, each in snapshots.items()}
        self._writer = threading.Thread(
            target=self._store, args=(copies, header, on_stored), name="checkpoint-writer"
        )
        self._writer.start()
        return self._folder(batches).location

    def wait(self) -> None:
        """Return once everything saved is stored, or raise what kept it from being."""
        if self._writer is None or self._writer is threading.current_thread():
            return
        self._writer.join()
        failure, self._writer, self._failure = self._failure, None, None
        if failure:
            raise failure

    def latest(self, on_damage: Callable[[str], None] = warnings.warn) -> Checkpoint | None:
        """The newest whole checkpoint. `on_damage` is told of each newer one that is not."""
        self.wait()
        problems: list[str] = []
        for batches in reversed(self.committed()):
            try:
                checkpoint = Checkpoint(self._folder(batches))
                checkpoint.verify()
            except DamagedCheckpoint as damage:
                self._damaged.add(batches)
                problems.append(str(damage))
                continue
            for problem in problems:
                on_damage(f"{problem} Using the one at batch {batches} instead.")
            return checkpoint
        if problems:
            raise DamagedCheckpoint("\n".join([*problems, f"None is whole. {self._remedy()}"]))
        return None

    def best(self) -> tuple[str, float] | None:
        """The location and metric of the best checkpoint; of equals, the earliest."""
        self.wait()
        ranked = self._ranked(self._readable())
        return (self._folder(ranked[0][0]).location, ranked[0][1]) if ranked else None

    def committed(self) -> list[int]:
        """The batches that have a manifest, in order."""
        return [each for each in self._folders() if MANIFEST in self._folder(each).names()]

    def _remedy(self) -> str:
        return f"Restore one, or remove {self.location} to start over."

    def _note_best(self, batches: int | None, metric: float | None) -> None:
        """Told of the best checkpoint that is to stay, if any, before others are removed."""

    def _store(
        self,
        unwritten: dict[str, Snapshot] | None,
        header: dict[str, Any],
        on_stored: Callable[[str], None] | None,
    ) -> None:
        try:
            if unwritten is not None:
                self._write(unwritten, header)
                unwritten.clear()
            if on_stored:
                on_stored(self._folder(header["batches"]).location)
            self._prune(newest=header["batches"])
        except BaseException as failure:
            self._failure = failure

    def _write(self, snapshots: dict[str, Snapshot], header: dict[str, Any]) -> None:
        batches = header["batches"]
        try:
            self._remove_leftovers()  # They may hold the space that this one needs.
            if header["metric"] is None and (replaced := self._open(batches)):
                header["metric"] = replaced.metric  # The weights are the same, so it still holds.
            with self._frozen.reusing(folder := self._folder(batches)) as reuse:
                write_checkpoint(folder, snapshots, header, reuse)
        except (FolderLost, CollectiveError):
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            with suppress(Exception):
                self._remove_leftovers()
            raise StorageError(
                f"Cannot write checkpoint {self._folder(batches).location}: {reason(error)}. "
                "Earlier checkpoints are intact: mend the storage, then resume the run."
            ) from None
        self._damaged.discard(batches)

    def _prune(self, newest: int) -> None:
        try:
            # A later checkpoint is one that a resumed run passed over, so it does not count.
            past = [each for each in self._readable() if each.batches <= newest]
            keep = {each.batches for each in past[-self._keep_latest :]}
            keep |= {batches for batches, _ in self._ranked(past)[: self._keep_best]}
            ranked = self._ranked([each for each in past if each.batches in keep])
            self._note_best(*(ranked[0] if ranked else (None, None)))
            for batches in self.committed():
                if batches < newest and batches not in keep:
                    self._folder(batches).remove(MANIFEST)
            self._damaged = {batches for batches in self._damaged if batches > newest}
            self._remove_leftovers()
        except Exception as error:  # The new checkpoint is safe, so training can go on.
            message = f"Cannot remove old checkpoints from {self.location}: {reason(error)}."
            warnings.warn(message, stacklevel=1)

    def _remove_leftovers(self) -> None:
        """Remove the files of writes and removals that were cut short, and of replaced versions."""
        for batches in self._folders():
            folder = self._folder(batches)
            names = folder.names()
            if MANIFEST not in names and KEEP not in names and batches not in self._damaged:
                folder.remove_all()
            elif checkpoint := self._open(batches):
                for name in checkpoint.superseded(names):
                    folder.remove(name)

    def _ranked(self, checkpoints: list[Checkpoint]) -> list[tuple[int, float]]:
        scored = [
            (each.batches, each.metric)
            for each in checkpoints
            if each.metric is not None and not math.isnan(each.metric)
        ]
        return sorted(scored, key=lambda pair: self._sign * pair[1])

    def _readable(self) -> list[Checkpoint]:
        return [each for each in map(self._open, self._folders()) if each]

    def _open(self, batches: int) -> Checkpoint | None:
        with suppress(DamagedCheckpoint):
            if batches not in self._damaged:
                return Checkpoint(self._folder(batches))
        return None

    def _folders(self) -> list[int]:
        try:
            names = self._root.names()
        except Exception as error:
            raise StorageError(f"Cannot list {self.location}: {reason(error)}.") from None
        return sorted(int(found[1]) for found in map(CHECKPOINT_NAME.fullmatch, names) if found)

    def _folder(self, batches: int) -> Storage:
        return self._root / f"batch-{batches:09d}"
