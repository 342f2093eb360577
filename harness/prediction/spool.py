"""Values that wait on the disk."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any


class Spool:
    """Named queues, each in a file that has no name: however the process ends, none is left."""

    def __init__(self, folder: Path) -> None:
        """Fails now if nothing can be written in `folder`."""
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self._file("")

    def add(self, value: Any, queue: str = "") -> None:
        pickle.dump(value, self._file(queue), pickle.HIGHEST_PROTOCOL)

    def read(self, queue: str = "") -> Iterator[Any]:
        """Its values, from the first."""
        file = self._file(queue)
        end = file.tell()
        file.seek(0)
        while file.tell() < end:
            yield pickle.load(file)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _file(self, queue: str) -> IO[bytes]:
        if queue not in self._files:
            self._files[queue] = TemporaryFile(dir=self._folder)  # noqa: SIM115
        return self._files[queue]
