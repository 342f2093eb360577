"""The kinds of file that predictions go into. numpy or pandas reads each without pickle.

A file's header depends on all of its rows: on their number, on the longest text, or on the type of
what the first batches left empty. So batches wait on the disk, and the file is written at the end.
"""

import csv
import io
import json
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.errors import HarnessError
from harness.prediction.spool import Spool
from harness.runs.files import to_strict_json

Cells = np.ndarray | list[Any]
Table = dict[str, Cells]
"""One batch's columns by name. It lacks those in which none of its samples has a value."""

_KEEPS_ANYTHING = "Write a .parquet or .jsonl file"
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class FileFormat(ABC):
    """Takes the batches one by one, and refuses at once what it will not be able to write."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        self._path, self._notify = path, notify
        self._spool = Spool(path.parent)

    @abstractmethod
    def add(self, table: Table, samples: int) -> None: ...

    @abstractmethod
    def write(self, file: IO[bytes]) -> None: ...

    def close(self) -> None:
        self._spool.close()

    def _cannot_hold(self, name: str, why: str, remedy: str = _KEEPS_ANYTHING) -> HarnessError:
        return HarnessError(f"{self._path} cannot hold the output `{name}`: {why}. {remedy}.")


class JsonLines(FileFormat):
    """An object for each sample."""

    def add(self, table: Table, samples: int) -> None:
        columns = {name: to_strict_json(cells) for name, cells in table.items()}
        rows = (
            {name: cells[row] for name, cells in columns.items() if cells[row] is not None}
            for row in range(samples)
        )
        self._spool.add("".join(f"{json.dumps(row)}\n" for row in rows).encode())

    def write(self, file: IO[bytes]) -> None:
        file.writelines(self._spool.read())


class _Rectangular(FileFormat):
    """A format in which all rows of a column have one shape."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        super().__init__(path, notify)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _array_of(self, name: str, cells: Cells) -> np.ndarray:
        try:
            array = np.asarray(cells)
        except ValueError:
            raise self._cannot_hold(name, "its samples differ in shape") from None
        self._require_shape(name, array.shape[1:])
        if array.dtype.kind == "O":
            raise self._cannot_hold(name, "it has None, dicts or huge integers in it")
        # numpy would turn the numbers into text.
        if array.dtype.kind == "U" and isinstance(cells, list):
            values = np.asarray(cells, dtype=object).flat
            if not all(isinstance(each, str) for each in values):
                raise self._mixed(name)
        return array

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (first := self._shapes.setdefault(name, shape)) != shape:
            why = f"some samples have the shape {list(first)}, and others {list(shape)}"
            raise self._cannot_hold(name, why)

    def _mixed(self, name: str) -> HarnessError:
        return self._cannot_hold(name, "it has both text and numbers", "Write a .jsonl file")


class Npz(_Rectangular):
    """An array for each column."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        super().__init__(path, notify)
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._samples = 0

    def add(self, table: Table, samples: int) -> None:
        if self._samples and (odd := table.keys() ^ self._dtypes.keys()):
            raise self._cannot_hold(min(odd), "only some samples have it")
        for name, cells in table.items():
            array = self._array_of(name, cells)
            known = self._dtypes.get(name, array.dtype)
            if (known.kind == "U") != (array.dtype.kind == "U"):
                raise self._mixed(name)
            self._dtypes[name] = np.result_type(known, array.dtype)
            self._spool.add(array, name)
        self._samples += samples

    def write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name in self._dtypes:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    self._write_array(member, name)

    def _write_array(self, file: IO[bytes], name: str) -> None:
        dtype, shape = self._dtypes[name], (self._samples, *self._shapes[name])
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for array in self._spool.read(name):
            file.write(array.astype(dtype, copy=False).tobytes())


class Npy(Npz):
    """The only column."""

    def add(self, table: Table, samples: int) -> None:
        if len(table) != 1:
            raise HarnessError(
                f"{self._path} can hold one array, but the outputs are {', '.join(table) or None}. "
                "Write a .npz file."
            )
        super().add(table, samples)

    def write(self, file: IO[bytes]) -> None:
        self._write_array(file, *self._dtypes)


class Csv(_Rectangular):
    """A line for each sample. Each element of an array has a column, as in `logits.0`."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        super().__init__(path, notify)
        self._has_escaped = False

    def add(self, table: Table, samples: int) -> None:
        blocks = {}
        for name, cells in table.items():
            is_flat = isinstance(cells, list) and not any(
                isinstance(each, list | np.ndarray) for each in cells
            )
            if is_flat:  # Such a column may have gaps.
                self._require_shape(name, ())
            array = np.asarray(cells, dtype=object) if is_flat else self._array_of(name, cells)
            blocks[name] = array.reshape(samples, -1)
        self._spool.add((blocks, samples))

    def write(self, file: IO[bytes]) -> None:
        headings = {
            name: [".".join([name, *map(str, index)]) for index in np.ndindex(shape)]
            for name, shape in self._shapes.items()
        }
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(self._as_text(each) for names in headings.values() for each in names)
        for blocks, samples in self._spool.read():
            rows: list[list[Any]] = [[] for _ in range(samples)]
            for name, names in headings.items():
                block = blocks[name] if name in blocks else np.full((samples, len(names)), None)
                for row, cells in zip(rows, block.tolist(), strict=True):
                    row += map(self._as_text, cells) if block.dtype.kind in "OU" else cells
            writer.writerows(rows)
        text.detach()

    def _as_text(self, cell: Any) -> Any:
        """A spreadsheet would run some text as a formula, even in quotes."""
        if not isinstance(cell, str):
            return cell.item() if isinstance(cell, np.generic) else cell
        if not cell.lstrip(" \n").startswith(_STARTS_A_FORMULA):
            return cell
        if not self._has_escaped:
            self._has_escaped = True
            self._notify(
                f"in {self._path}, text that a spreadsheet would take for a formula has an "
                "apostrophe before it. Every other format keeps such text as it is."
            )
        return f"'{cell}"
