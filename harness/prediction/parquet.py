"""Parquet files, which need pyarrow."""

import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.errors import UsageError
from harness.prediction.formats import Cells, FileFormat, Table

if not find_spec("pyarrow"):
    raise UsageError("A .parquet file needs pyarrow: pip install 'trial-harness[parquet]'")

import pyarrow as pa
import pyarrow.parquet as pq

# A row group is held in memory. It ends at whichever of these it reaches first.
_GROUP_BYTES, _GROUP_BATCHES = 4 << 20, 1000


class Parquet(FileFormat):
    """A row for each sample. An array is a list, and may have another length in each row."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        super().__init__(path, notify)
        self._fields: dict[str, pa.Field] = {}

    def add(self, table: Table, samples: int) -> None:
        arrays = {}
        for name, cells in table.items():
            try:
                arrays[name] = _arrow(cells)
                self._widen(pa.field(name, arrays[name].type))
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                why = str(error).rstrip(".")
                raise self._cannot_hold(name, why, "Write a .jsonl file") from None
        self._spool.add((arrays, samples))

    def write(self, file: IO[bytes]) -> None:
        schema = pa.schema(self._fields.values())
        with pq.ParquetWriter(file, schema) as writer:
            for group in self._row_groups(schema):
                writer.write_table(pa.concat_tables(group))

    def _widen(self, field: pa.Field) -> None:
        """A batch in which nothing was detected does not show what type a detection has."""
        if (known := self._fields.get(field.name)) is None or known != field:
            schemas = [pa.schema([each]) for each in (known, field) if each is not None]
            [widest] = pa.unify_schemas(schemas, promote_options="permissive")
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([widest])).close()  # It may refuse.
            self._fields[field.name] = widest

    def _row_groups(self, schema: pa.Schema) -> Iterator[list[pa.Table]]:
        group, size = [], 0
        for arrays, samples in self._spool.read():
            columns = [
                arrays.get(each.name, pa.nulls(samples)).cast(each.type, safe=False)
                for each in schema
            ]
            group.append(pa.table(columns, schema=schema))
            size += group[-1].nbytes
            if size >= _GROUP_BYTES or len(group) == _GROUP_BATCHES:
                yield group
                group, size = [], 0
        if group:
            yield group


def _arrow(cells: Cells) -> pa.Array:
    if isinstance(cells, list):
        return pa.array(_with_flat_arrays(cells))
    array = pa.array(cells.reshape(-1))
    for depth in reversed(range(1, cells.ndim)):
        offsets = np.arange(math.prod(cells.shape[:depth]) + 1) * cells.shape[depth]
        array = pa.ListArray.from_arrays(offsets, array)
    return array


def _with_flat_arrays(value: Any) -> Any:
    """pyarrow takes arrays of one dimension. An empty one may be `zeros(0)` beside boxes of 4."""
    if isinstance(value, dict):
        return {key: _with_flat_arrays(each) for key, each in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [_with_flat_arrays(each) for each in value]
    return [] if isinstance(value, np.ndarray) and not value.size else value
