"""Gives a new checkpoint the files of frozen weights that an earlier one has already.

Parameters that need no gradient, if a model has 1 MB of them, and buffers of that size go in files
of about 64 MB, named by their content. A later checkpoint gets a hard link, or under a URL a copy
made within the store. A file that was changed in place can be restored from a copy of any
checkpoint that had it, or from the first checkpoint of a new run of the same model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from harness.runs.storage import Storage
from harness.runs.store.checkpoint import Checkpoint, DamagedCheckpoint, Fingerprint


class FrozenFiles:
    """A file is checked before it is used again, so that no checkpoint inherits damage."""

    def __init__(self, checkpoints: Callable[[], list[Checkpoint]]) -> None:
        self._checkpoints = checkpoints
        self._versions: dict[tuple[str, str], str | None] = {}
        """Of the latest checkpoint's files, as they were stored. They spare a download."""

    @contextmanager
    def reusing(self, target: Storage) -> Iterator[Callable[[str, Fingerprint], bool]]:
        """Around the writing of a checkpoint."""
        names: list[str] = []

        @cache
        def candidates() -> list[Checkpoint]:
            """The one that is being replaced must stay whole, so it keeps what it has."""
            newest_first = self._checkpoints()[::-1]
            return sorted(newest_first, key=lambda each: each.location != target.location)

        def reuse(name: str, fingerprint: Fingerprint) -> bool:
            names.append(name)
            for each in candidates():
                if each.files.get(name) == fingerprint and self._is_intact(each, name):
                    return each.location == target.location or target.adopt(name, each.storage)
            return False

        yield reuse
        with suppress(OSError):  # The checkpoint is stored, whatever happens now.
            self._versions = {(target.location, name): target.version(name) for name in names}

    def _is_intact(self, checkpoint: Checkpoint, name: str) -> bool:
        version = self._versions.get((checkpoint.location, name))
        try:
            if not version or version != checkpoint.storage.version(name):
                checkpoint.verify(name)
        except DamagedCheckpoint:
            return False
        return True
