"""A folder on a disk or behind an fsspec URL, with the few operations that checkpoints need."""

from __future__ import annotations

import glob
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from harness.errors import UsageError
from harness.runs.files import reason, replacing
from harness.runs.remote import Remote

# These have no folders to make, and asking for one would create a mistyped bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss"}


class Storage:
    """One folder, which need not exist yet. Using it never draws from the global `random`."""

    def __init__(
        self, location: str | os.PathLike[str], guard: Callable[[], None] = lambda: None
    ) -> None:
        self.guard = guard
        """Called before each change, here or below. It raises to forbid that."""
        location = os.fspath(location)
        if "://" in location:
            self.location = location.rstrip("/")
            files, self._path = _connect(self.location)
        else:
            self.location = self._path = os.path.abspath(os.path.expanduser(location))
            files = LocalFileSystem()
        self._is_local = isinstance(files, LocalFileSystem)
        is_here = self._is_local or files.protocol == "memory"
        self._files: Any = files if is_here else Remote(files, dict(os.environ))
        self._is_object_store = self.location.partition("://")[0] in _OBJECT_STORES

    def __truediv__(self, name: str) -> Storage:
        inner = copy(self)
        inner.location, inner._path = f"{self.location}/{name}", f"{self._path}/{name}"
        return inner

    def names(self) -> list[str]:
        """What the folder holds now; nothing if there is no such folder."""
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        # Listing a file gives that file.
        inside = (path.rstrip("/") for path in paths)
        return sorted(path.rpartition("/")[2] for path in inside if path != self._path)

    def files(self) -> list[str]:
        """The files here and below, as paths from here."""
        self._files.invalidate_cache()
        return [path.removeprefix(f"{self._path}/") for path in self._files.find(self._path)]

    def read(self, name: str) -> bytes:
        return self._files.cat_file(f"{self._path}/{name}")

    def open(self, name: str) -> closing[BinaryIO]:
        self._files.invalidate_cache()
        return closing(self._files.open(f"{self._path}/{name}", "rb"))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Open a new file, whose content is durable once the block ends."""
        self.guard()
        if not self._is_object_store:
            self._files.makedirs(self._path, exist_ok=True)
        if self._is_local:  # It may be a hard link, whose other names must keep their content.
            Path(self._path, name).unlink(missing_ok=True)
        with closing(self._files.open(f"{self._path}/{name}", "wb")) as file:
            yield file
            if self._is_local:
                file.flush()
                os.fsync(file.fileno())

    def adopt(self, name: str, source: Storage) -> bool:
        """Take a file of another folder, by a hard link or a copy within the storage, if it can."""
        self.guard()
        origin, path = f"{source._path}/{name}", f"{self._path}/{name}"
        try:
            if self._is_local:
                Path(path).unlink(missing_ok=True)
                os.link(origin, path)
            else:
                self._files.cp_file(origin, path)
        except (OSError, NotImplementedError):
            return False
        return True

    def version(self, name: str) -> str | None:
        """What changes whenever an object is replaced. Other storage has nothing as sure."""
        if self._is_object_store:
            with suppress(FileNotFoundError):
                self._files.invalidate_cache()
                return str(self._files.ukey(f"{self._path}/{name}"))
        return None

    def publish(self, name: str, content: bytes) -> None:
        """Make `name` appear or change in one step, after every file that was created before."""
        self.guard()
        path = f"{self._path}/{name}"
        if self._is_local:
            _sync_folder(self._path)
            with replacing(Path(path)) as file:
                file.write(content)
            _sync_folder(self._path)
            _sync_folder(os.path.dirname(self._path))
        elif self._is_object_store:  # An object appears whole, and moving one would copy it.
            self._files.pipe_file(path, content)
        else:
            self._files.pipe_file(f"{path}.tmp", content)
            self._files.mv(f"{path}.tmp", path)

    def remove(self, name: str) -> None:
        self.guard()
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._path}/{name}")

    def remove_all(self) -> None:
        self.guard()
        # Except on a local disk, `rm` reads its path as a pattern, which may match another run's.
        with suppress(FileNotFoundError):
            self._files.rm(
                self._path if self._is_local else glob.escape(self._path), recursive=True
            )


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot.
        os.fsync(descriptor)
    os.close(descriptor)


@cache
def check_writable(location: str) -> None:
    """Learn of a wrong bucket or key now, and not at the first checkpoint."""
    storage, probe = Storage(location), f".probe-{secrets.token_hex(4)}"
    try:
        with storage.create(probe) as file:
            file.write(b"trial-harness")
        storage.remove(probe)
    except Exception as error:  # Each file system has exceptions of its own.
        raise UsageError(
            f"Cannot write to checkpoint_storage {location}: {reason(error)}. "
            "Check the location, and your permissions or credentials."
        ) from None


def _connect(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    try:
        return fsspec.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise UsageError(f"Cannot open {url}: {reason(error)}.") from None
