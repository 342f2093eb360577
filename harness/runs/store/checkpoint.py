"""One checkpoint: a folder of files, and a manifest that lists them with their checksums.

The manifest is written last and removed first, so a folder is a checkpoint exactly while it has
one. That needs no renaming of folders, which object stores cannot do.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from harness.errors import HarnessError, StorageError, UsageError
from harness.runs.files import from_strict_json, reason, refuse_newer_format, to_strict_json
from harness.runs.storage import Storage
from harness.runs.store.encoding import Snapshot, decode, outline, unpacked
from harness.runs.store.tensor_file import (
    CHUNK_BYTES,
    Read,
    TensorSpec,
    read_header,
    read_tensor,
    skip_tensor,
    stream_tensors,
)

FORMAT = 2
"""Format 1 has no files of frozen weights, and does not say which device a tensor was on."""
MANIFEST = "manifest.json"

Fingerprint = dict[str, Any]
"""A file's size and SHA-256."""


class DamagedCheckpoint(StorageError):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class StoredPart:
    """One part of a checkpoint, whose tensors have not been read."""

    tree: Any
    specs: dict[str, TensorSpec]
    read: Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]
    """These tensors, in the order of `specs`. Damage shows only once all have been taken."""


class Checkpoint:
    """Opening one reads only its manifest. Each part is checked as it is loaded."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.location = storage.location
        self._manifest = self._read_manifest()
        self.batches: int = self._manifest["batches"]
        self.metric: float | None = from_strict_json(self._manifest["metric"])
        self.info: dict[str, Any] = from_strict_json(self._manifest["info"])
        self.parts: list[str] = list(self._manifest["parts"])
        self.files: dict[str, Fingerprint] = self._manifest["files"]
        self.start: str | None = self._manifest.get("start")
        """The token of the run's start that wrote it."""

    def __repr__(self) -> str:
        return f"<Checkpoint {self.location}>"

    def load(self, part: str) -> Any:
        """With its tensors on the CPU."""
        stored = self.open_part(part)
        with self._decoding(self._manifest["parts"][part]["tree"]):
            _, nodes = outline(stored.tree)
            tensors = {name: unpacked(nodes[name], each) for name, each in stored.read(nodes)}
            return decode(stored.tree, tensors)

    def open_part(self, part: str) -> StoredPart:
        if not self.parts:
            raise UsageError(
                f"Checkpoint {self.location} holds a script's own files, which only that script "
                "knows how to load. Take them from that folder."
            )
        if part not in self.parts:
            raise HarnessError(
                f"Checkpoint {self.location} has no {part!r}, only {', '.join(self.parts)}."
            )
        files = self._manifest["parts"][part]
        headers = {
            name: self._header(name) for name in (files["tensors"], *files.get("frozen", ()))
        }
        specs = {name: spec for header in headers.values() for name, spec in header.items()}
        with self._decoding(files["tree"], *headers):
            tree = json.loads(self._read(files["tree"]))
            if strays := outline(tree)[1].keys() ^ specs.keys():
                raise KeyError(min(strays))
        return StoredPart(tree, specs, partial(self._tensors, headers))

    def verify(self, *names: str) -> None:
        """Read these files or all, and raise DamagedCheckpoint for one that has changed."""
        for name in names or self.files:
            self._check(name, _fingerprint(self._chunks(name)))

    def copy_to(self, target: Storage) -> None:
        """With the files that callbacks have added to it."""
        with self._reading(MANIFEST):
            manifest = self.storage.read(MANIFEST)
        for path in {*self.files, *self.storage.files()} - {MANIFEST}:
            folder, _, name = path.rpartition("/")
            write_chunks(target / folder if folder else target, name, self._chunks(path))
        target.publish(MANIFEST, manifest)

    def superseded(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that belong to another version of this checkpoint, not to a user."""
        parts = "|".join(map(re.escape, self.parts))
        ours = re.compile(
            rf"({parts})(\.[0-9a-f]{{8}})?\.(state\.json|safetensors)|\.?{MANIFEST}.*\.tmp"
            r"|frozen-[0-9a-f]{16}\.safetensors"
        )
        return [name for name in names if ours.fullmatch(name) and name not in self.files]

    def _header(self, name: str) -> dict[str, TensorSpec]:
        with self._decoding(name), self._opened(name) as read:
            return read_header(read, self.files[name]["bytes"])

    def _tensors(
        self, headers: Mapping[str, Mapping[str, TensorSpec]], names: Collection[str]
    ) -> Iterator[tuple[str, Tensor]]:
        for file, header in headers.items():
            if not any(name in names for name in header):
                continue
            digest = hashlib.sha256()
            with self._decoding(file), self._opened(file, digest) as read:
                if read_header(read, self.files[file]["bytes"]) != header:
                    raise ValueError("it has changed while it was read")
                for name, spec in header.items():
                    if name in names:
                        yield name, read_tensor(read, spec)
                    else:
                        skip_tensor(read, spec)
            if digest.hexdigest() != self.files[file]["sha256"]:
                self.verify(file)  # which says how
                raise self._damaged(file, "does not match its checksum")

    @contextmanager
    def _opened(self, name: str, digest: Any = None) -> Iterator[Read]:
        """With a `digest`, all of it must be read."""

        def read(size: int) -> bytes:
            content = b""
            with self._reading(name):
                while len(content) < size and (more := file.read(size - len(content))):
                    content += more
            if len(content) < size:
                raise ValueError("it is cut short")
            if digest:
                digest.update(content)
            return content

        with self._reading(name):
            opened = self.storage.open(name)
        with opened as file:
            yield read
            if digest:
                with self._reading(name):
                    digest.update(file.read(1))  # There should be no more.

    def _chunks(self, name: str) -> Iterator[bytes]:
        with self._reading(name), self.storage.open(name) as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def _read(self, name: str) -> bytes:
        with self._reading(name):
            content = self.storage.read(name)
        self._check(name, _fingerprint([content]))
        return content

    def _check(self, name: str, found: Fingerprint) -> None:
        written = self.files[name]
        if found["bytes"] != written["bytes"]:
            raise self._damaged(name, f"has {found['bytes']} bytes, not {written['bytes']}")
        if found != written:
            raise self._damaged(name, "does not match its checksum")

    def _read_manifest(self) -> dict[str, Any]:
        with self._reading(MANIFEST):
            content = self.storage.read(MANIFEST)
        try:
            manifest = json.loads(content)
            self._require_known(manifest["format"])
            checksum = manifest.pop("sha256")
        except (ValueError, KeyError, TypeError):
            raise self._damaged(MANIFEST, "cannot be parsed") from None
        if checksum != _manifest_checksum(manifest):
            raise self._damaged(MANIFEST, "does not match its checksum")
        return manifest

    def _require_known(self, found: Any) -> None:
        """Not damage, for which a checkpoint would be passed over and removed."""
        if type(found) is not int or found < 1:
            raise UsageError(
                f"Checkpoint {self.location} has format {found!r}, which is unknown: this version "
                f"of trial-harness reads formats 1 to {FORMAT}. Open it with what wrote it."
            )
        refuse_newer_format(found, FORMAT, f"Checkpoint {self.location}")

    @contextmanager
    def _decoding(self, *names: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError) as error:
            self.verify(*names)  # which knows better what is wrong, if any has changed
            raise self._damaged(names[0], f"cannot be decoded ({error})") from None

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
    storage: Storage,
    parts: Mapping[str, Snapshot],
    header: Mapping[str, Any],
    reuse: Callable[[str, Fingerprint], bool],
    written: Mapping[str, Fingerprint] = {},
) -> None:
    """Write `parts`, then the manifest with `header`'s batches, metric and info.

    `reuse` is asked for each file of frozen weights, and says whether it has put that in place.
    `written` are files that are in the folder already, and belong to the checkpoint too.
    """
    # A checkpoint that is being replaced stays whole until its manifest is.
    suffix = f".{secrets.token_hex(4)}" if MANIFEST in storage.names() else ""
    files = dict(written)
    manifest: dict[str, Any] = {"format": FORMAT, **to_strict_json(header)}
    manifest |= {"parts": {}, "files": files}
    for part, snapshot in parts.items():
        tree, tensors = f"{part}{suffix}.state.json", f"{part}{suffix}.safetensors"
        entry: dict[str, Any] = {"tree": tree, "tensors": tensors}
        files[tree] = write_chunks(storage, tree, [json.dumps(snapshot.tree).encode()])
        files[tensors] = write_chunks(storage, tensors, stream_tensors(snapshot.tensors))
        for group in snapshot.frozen:
            # Every byte is hashed every time: a write through `.data` leaves no other trace.
            fingerprint = _fingerprint(stream_tensors(group))
            name = f"frozen-{fingerprint['sha256'][:16]}.safetensors"
            if name not in files and not reuse(name, fingerprint):
                write_chunks(storage, name, stream_tensors(group))
            files[name] = fingerprint
            entry.setdefault("frozen", []).append(name)
        manifest["parts"][part] = entry
    manifest["sha256"] = _manifest_checksum(manifest)
    storage.publish(MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def write_chunks(storage: Storage, name: str, chunks: Iterable[bytes | memoryview]) -> Fingerprint:
    def written() -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            file.write(chunk)
            yield chunk

    with storage.create(name) as file:
        return _fingerprint(written())


def _fingerprint(chunks: Iterable[bytes | memoryview]) -> Fingerprint:
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
