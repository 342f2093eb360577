"""`core_context.checkpoint`: folders of a script's own files, kept in the run's store.

Only the chief writes to the store. Files pass between machines through the workers' collectives,
so no file system need be shared.
"""

from __future__ import annotations

import enum
import hashlib
import os
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.determined.core.distributed import DistributedContext
from harness.determined.core.train import as_steps
from harness.errors import HarnessError
from harness.runs.files import to_strict_json

if TYPE_CHECKING:
    from harness.determined.master import Master

Selector = Callable[[str], bool]
Files = dict[str, str]
"""The path of each file, by its name in the checkpoint."""

_MESSAGE_BYTES = 16 << 20


class DownloadMode(enum.Enum):
    """Whether all workers ask for a checkpoint in step, or each for itself."""

    LocalWorkersShareDownload = "LOCAL_WORKERS_SHARE_DOWNLOAD"
    NoSharedDownload = "NO_SHARED_DOWNLOAD"


class CheckpointContext:
    """With `shard=True` all workers make the call, and their files and metadata are merged."""

    def __init__(self, master: Master, distributed: DistributedContext, cleanup: ExitStack) -> None:
        self._master, self._ranks, self._cleanup = master, distributed, cleanup

    @contextmanager
    def store_path(
        self, metadata: dict[str, Any] | None = None, *, shard: bool = False
    ) -> Iterator[tuple[Path, str]]:
        """A folder to write to, and the checkpoint's id. An exception stores nothing."""
        ranks, storage_id = self._ranks, self._new_id("store_path", shard)
        folder: Any = None if ranks.local_rank else self._scratch()
        folder = ranks.broadcast_local(folder) if shard else folder
        yield Path(folder), storage_id
        if shard:
            ranks.allgather(None)  # Here and below, an empty gather is a barrier.
        location = self._store(storage_id, files_in(folder), metadata, shard)
        if not ranks.local_rank:
            shutil.rmtree(folder)
            if location and os.path.isdir(location):  # Scripts go on reading from the path.
                os.symlink(location, folder)
        if shard:
            ranks.allgather(None)

    def upload(
        self,
        ckpt_dir: str | os.PathLike[str] | None,
        metadata: dict[str, Any] | None = None,
        *,
        shard: bool = False,
        selector: Selector | None = None,
    ) -> str:
        """Store a copy of a folder's files, or of those whose names `selector` takes."""
        storage_id = self._new_id("upload", shard)
        if not any(self._ranks.allgather(bool(ckpt_dir)) if shard else [ckpt_dir]):
            raise RuntimeError("checkpoint.upload() was given no folder.")
        files = files_in(ckpt_dir) if ckpt_dir else {}
        chosen = {name: path for name, path in files.items() if not selector or selector(name)}
        self._store(storage_id, chosen, metadata, shard)
        return storage_id

    @contextmanager
    def restore_path(
        self,
        storage_id: str,
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> Iterator[Path]:
        """A folder with the checkpoint's files, whose checksums have been checked."""
        yield self._fetch(storage_id, download_mode, selector)[0]

    def download(
        self,
        storage_id: str,
        ckpt_dir: str | os.PathLike[str],
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> None:
        folder, names = self._fetch(storage_id, download_mode, selector)
        is_alone = DownloadMode(download_mode) is DownloadMode.NoSharedDownload
        if is_alone or not self._ranks.local_rank:
            os.makedirs(ckpt_dir, exist_ok=True)
            for name in names:
                shutil.copyfile(folder / name, _new_file(Path(ckpt_dir), name))
        if not is_alone:
            self._ranks.allgather(None)

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        return self._master.checkpoint_metadata(os.fspath(storage_id))

    def delete(self, storage_id: str) -> None:
        self._master.delete_checkpoint(storage_id)

    def _new_id(self, method: str, shard: bool) -> str:
        """Under `shard`, it returns once all workers are here, and so have written their files."""
        if self._ranks.rank and not shard:
            raise RuntimeError(
                f"rank {self._ranks.rank} called checkpoint.{method}(), but without shard=True "
                "only the chief may."
            )
        own = str(uuid.uuid4())
        return self._ranks.allgather(own)[0] if shard else own

    def _store(
        self, storage_id: str, files: Files, metadata: dict[str, Any] | None, shard: bool
    ) -> str | None:
        """Returns the location, on the chief."""
        ranks, metadata = self._ranks, to_strict_json(metadata or {})
        files = {name: path for name, path in files.items() if name != "metadata.json"}
        if shard:
            metadata = merged_metadata(ranks.allgather(metadata))
        if "steps_completed" not in metadata:
            raise ValueError("a checkpoint's metadata needs 'steps_completed'.")
        steps = as_steps(metadata["steps_completed"])
        with ExitStack() as stack:
            if shard:
                files = self._collect(files, stack)
            store = self._master.store_checkpoint
            location = None if ranks.rank else store(storage_id, steps, files, metadata)
        if shard:
            ranks.allgather(None)  # Until now the chief was reading the others' files.
        return location

    def _collect(self, own: Files, stack: ExitStack) -> Files:
        """Every worker's files, as the chief can read them."""
        ranks = self._ranks
        offers: dict[str, dict[tuple[int, str], int]] = defaultdict(dict)
        for rank, (machine, files) in enumerate(ranks.allgather((ranks.cross_rank, own))):
            for name, path in files.items():
                offers[name].setdefault((machine, path), rank)
        contested = [name for name in own if len(offers[name]) > 1]
        digests = ranks.allgather({name: _digest(own[name]) for name in contested})
        collected, inbox = {}, None
        for name, sources in offers.items():
            if len({digests[rank].get(name) for rank in sources.values()}) > 1:
                raise RuntimeError(
                    f"ranks {list(sources.values())} gave the checkpoint different files named "
                    f"{name}. Put the rank in the name, or let one rank write it."
                )
            (machine, collected[name]), owner = next(iter(sources.items()))
            if machine:
                if not (ranks.rank or inbox):
                    stack.callback(shutil.rmtree, inbox := self._scratch())
                target = _new_file(Path(inbox), name) if inbox else None
                self._send(owner, collected[name], target)
                collected[name] = str(target)
        return collected

    def _fetch(
        self, storage_id: str, mode: DownloadMode, selector: Selector | None
    ) -> tuple[Path, list[str]]:
        """A folder on this machine, and the names of the files that are wanted from it."""
        ranks, storage_id = self._ranks, os.fspath(storage_id)
        if DownloadMode(mode) is DownloadMode.NoSharedDownload:
            folder, names = self._master.fetch_checkpoint(storage_id)
            return folder, list(filter(selector, names))
        found: Any = None
        try:
            found = None if ranks.rank else self._master.fetch_checkpoint(storage_id)
        except HarnessError as error:  # All must raise it, in case the script goes on.
            found = error
        if isinstance(found := ranks.broadcast(found), HarnessError):
            raise found
        source, names = found
        names = sorted(set().union(*ranks.allgather(list(filter(selector, names)))))
        if ranks.cross_size == 1:
            return source, names
        receives = ranks.cross_rank and not ranks.local_rank
        folder = ranks.broadcast_local(Path(self._scratch()) if receives else source)
        for name in names:
            self._send(0, source / name, _new_file(folder, name) if receives else None)
        ranks.allgather(None)
        return folder, names

    def _send(self, sender: int, source: str | Path, target: Path | None) -> None:
        """Copy one worker's file to each that gives a `target`."""
        with ExitStack() as stack:
            is_sender = self._ranks.rank == sender
            read = stack.enter_context(open(source, "rb")).read if is_sender else lambda _: b""
            write = stack.enter_context(target.open("wb")).write if target else len
            while piece := self._ranks.allgather(read(_MESSAGE_BYTES))[sender]:
                write(piece)

    def _scratch(self) -> str:
        """A new folder that lasts as long as the context."""
        parent = None if self._ranks.rank else self._master.scratch()
        holder = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent))
        os.mkdir(folder := os.path.join(holder, "checkpoint"))
        return folder


def files_in(folder: str | os.PathLike[str]) -> Files:
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"{folder} is not a folder, so it cannot be a checkpoint.")
    root = os.path.realpath(folder)
    walk = os.walk(root, followlinks=True)
    paths = (os.path.join(parent, name) for parent, _, names in walk for name in names)
    return {os.path.relpath(path, root): path for path in sorted(paths)}


def merged_metadata(by_rank: list[Mapping[str, Any]], within: str = "") -> dict[str, Any]:
    """Dicts are merged. Any other value must be the same on all ranks that give it."""
    merged = {}
    for key in dict.fromkeys(key for each in by_rank for key in each):
        values = [each[key] for each in by_rank if key in each]
        if all(isinstance(value, dict) for value in values):
            merged[key] = merged_metadata(values, f"{within}{key}/")
        elif values.count(values[0]) == len(values):
            merged[key] = values[0]
        else:
            raise RuntimeError(f"the ranks' metadata differ in {within}{key}: {values}.")
    return merged


def _new_file(folder: Path, name: str) -> Path:
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path


def _digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(_MESSAGE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
