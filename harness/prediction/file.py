"""A file of predictions, which appears whole or not at all."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.errors import HarnessError, UsageError
from harness.prediction.columns import Column, Columns
from harness.prediction.formats import Cells, Table
from harness.prediction.outputs import OutputPath, parts_of
from harness.project import import_object
from harness.runs.files import reason, replacing, require_free, writing

_FORMATS = {
    ".npy": "harness.prediction.formats:Npy",
    ".npz": "harness.prediction.formats:Npz",
    ".csv": "harness.prediction.formats:Csv",
    ".jsonl": "harness.prediction.formats:JsonLines",
    ".parquet": "harness.prediction.parquet:Parquet",
}
_NUMPYS_FLOATS = torch.float16, torch.float32, torch.float64


class PredictionFile:
    """Making one refuses a path that cannot be used. Nothing is at the path until `finish`."""

    def __init__(self, path: Path, force: bool, notify: Callable[[str], None]) -> None:
        if (suffix := path.suffix.lower()) not in _FORMATS:
            *others, last = _FORMATS
            raise UsageError(
                f"Cannot tell which format {path} is: end it in {', '.join(others)} or {last}."
            )
        require_free(path, force)
        make_format = import_object(_FORMATS[suffix])
        self._path, self._force = path.absolute(), force  # Ranks work in the project's folder.
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._format = make_format(self._path, notify)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {reason(error)}.") from None

    def add(self, columns: Columns, samples: int) -> None:
        table: Table = {}
        for path, column in columns.items():
            for name, cells in _named(path, _for_numpy(column)):
                if table.setdefault(name, cells) is not cells:
                    raise HarnessError(f"Two outputs would both be called `{name}`. Rename one.")
        with writing(self._path):
            self._format.add(table, samples)

    def finish(self) -> None:
        path = self._path
        if is_taken := path.exists() and not self._force:
            path = path.with_stem(f"{path.stem}-{secrets.token_hex(2)}")
        with writing(path), replacing(path) as file:
            self._format.write(file)
        if is_taken:
            raise HarnessError(
                f"{self._path} has appeared meanwhile, so the outputs are in {path}."
            )

    def close(self) -> None:
        with suppress(OSError):  # A full disk has been reported already.
            self._format.close()


def _named(path: OutputPath, cells: Cells) -> Iterator[tuple[str, Cells]]:
    """If each sample has a dict, as from a detector, each of its keys is a column."""
    present = [each for each in cells if each is not None] if isinstance(cells, list) else cells
    if isinstance(present, np.ndarray) or not all(isinstance(each, dict) for each in present):
        yield ".".join(map(str, path)) or "output", cells
        return
    for key in dict.fromkeys(key for each in present for key in each):
        yield from _named((*path, key), [each.get(key) if each else None for each in cells])


def _for_numpy(value: Column | Any) -> Any:
    """With arrays for tensors, and dicts for tuples, whose items need not be of one type."""
    if isinstance(value, Tensor):
        is_known = value.dtype in _NUMPYS_FLOATS or not value.is_floating_point()
        return (value if is_known else value.float()).numpy()[()]  # float32 holds any narrower one
    if isinstance(value, dict | tuple):
        return {str(key): _for_numpy(part) for key, part in parts_of(value).items()}
    return [_for_numpy(each) for each in value] if isinstance(value, list) else value
