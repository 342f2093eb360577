"""One checkpoint: a folder of files, and a manifest that lists them with their checksums.

The manifest is written last and removed first, so a folder is a checkpoint exactly while it has
one. That needs no renaming of folders, which object stores cannot do.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch

from harness.errors import HarnessError, StorageError
from harness.runs.files import from_strict_json, reason, refuse_newer_format, to_strict_json
from harness.runs.storage import Storage
from harness.runs.store.encoding import Snapshot, decode
from harness.runs.store.tensor_file import CHUNK_BYTES, stream_tensors

FORMAT = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(StorageError):
    """A checkpoint's files are not what was written."""


class Checkpoint:
    """Opening one reads only its manifest. Each part is checked as it is loaded."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.location = storage.location
        self._manifest = self._read_manifest()
        self.batches: int = self._manifest["batches"]
        self.metric: float | None = from_strict_json(self._manifest["metric"])
        self.info: dict[str, Any] = from_strict_json(self._manifest["info"])
        self.parts: list[str] = list(self._manifest["parts"])
        self.start: str | None = self._manifest.get("start")
        """The token of the run's start that wrote it."""

    def __repr__(self) -> str:
        return f"<Checkpoint {self.location}>"

    def load(self, part: str) -> Any:
        if part not in self.parts:
            raise HarnessError(
                f"Checkpoint {self.location} has no {part!r}, only {', '.join(self.parts)}."
            )
        files = self._manifest["parts"][part]
        try:
            tensors = safetensors.torch.load(self._read(files["tensors"]))
            return decode(json.loads(self._read(files["tree"])), tensors)
        except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
            raise self._damaged(files["tree"], f"cannot be decoded ({error})") from None

    def verify(self) -> None:
        """Read every file, and raise DamagedCheckpoint for one that has changed."""
        for name in self._manifest["files"]:
            self._check(name, self._chunks(name))

    def copy_to(self, target: Storage) -> None:
        """With the files that callbacks have added to it."""
        with self._reading(MANIFEST):
            manifest = self._storage.read(MANIFEST)
        for path in {*self._manifest["files"], *self._storage.files()} - {MANIFEST}:
            folder, _, name = path.rpartition("/")
            _write(target / folder if folder else target, name, self._chunks(path))
        target.publish(MANIFEST, manifest)

    def superseded(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that belong to another version of this checkpoint, not to a user."""
        parts = "|".join(map(re.escape, self.parts))
        ours = re.compile(
            rf"({parts})(\.[0-9a-f]{{8}})?\.(state\.json|safetensors)|\.?{MANIFEST}.*\.tmp"
        )
        return [
            name for name in names if ours.fullmatch(name) and name not in self._manifest["files"]
        ]

    def _chunks(self, name: str) -> Iterator[bytes]:
        with self._reading(name), self._storage.open(name) as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def _read(self, name: str) -> bytes:
        with self._reading(name):
            content = self._storage.read(name)
        self._check(name, [content])
        return content

    def _check(self, name: str, chunks: Iterable[bytes]) -> None:
        found, written = _fingerprint(chunks), self._manifest["files"][name]
        if found["bytes"] != written["bytes"]:
            raise self._damaged(name, f"has {found['bytes']} bytes, not {written['bytes']}")
        if found != written:
            raise self._damaged(name, "does not match its checksum")

    def _read_manifest(self) -> dict[str, Any]:
        with self._reading(MANIFEST):
            content = self._storage.read(MANIFEST)
        try:
            manifest = json.loads(content)
            refuse_newer_format(manifest["format"], FORMAT, f"Checkpoint {self.location}")
            checksum = manifest.pop("sha256")
        except (ValueError, KeyError, TypeError):
            raise self._damaged(MANIFEST, "cannot be parsed") from None
        if checksum != _manifest_checksum(manifest):
            raise self._damaged(MANIFEST, "does not match its checksum")
        return manifest

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except HarnessError:
            raise
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None
        except Exception as error:
            # Not damage: a storage that is down must not send a run back to older work.
            raise StorageError(f"Cannot read {self.location}/{name}: {reason(error)}.") from None

    def _damaged(self, name: str, problem: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"Checkpoint {self.location} is damaged: {name} {problem}.")


def write_checkpoint(
    storage: Storage, parts: Mapping[str, Snapshot], header: Mapping[str, Any]
) -> None:
    """Write `parts`, then the manifest with `header`'s batches, metric and info."""
    # A checkpoint that is being replaced stays whole until its manifest is.
    suffix = f".{secrets.token_hex(4)}" if MANIFEST in storage.names() else ""
    manifest: dict[str, Any] = {"format": FORMAT, **to_strict_json(header)}
    manifest |= {"parts": {}, "files": {}}
    for part, snapshot in parts.items():
        tree, tensors = f"{part}{suffix}.state.json", f"{part}{suffix}.safetensors"
        manifest["parts"][part] = {"tree": tree, "tensors": tensors}
        manifest["files"][tree] = _write(storage, tree, [json.dumps(snapshot.tree).encode()])
        manifest["files"][tensors] = _write(storage, tensors, stream_tensors(snapshot.tensors))
    manifest["sha256"] = _manifest_checksum(manifest)
    storage.publish(MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def _write(storage: Storage, name: str, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    def written() -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            file.write(chunk)
            yield chunk

    with storage.create(name) as file:
        return _fingerprint(written())


def _fingerprint(chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
