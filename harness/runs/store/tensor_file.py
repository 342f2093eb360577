"""Safetensors files, written and read as a stream.

The library works with a local path or with one `bytes` object, a further copy of the whole state.
A stream goes to any storage, is hashed on the way, and lets the training thread run.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.collectives.base import as_bytes

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
CHUNK_BYTES = 1 << 22
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_LENGTH = struct.Struct("<Q")

Read = Callable[[int], bytes]
"""Gives exactly so many of a file's next bytes."""


class TensorSpec(NamedTuple):
    """A tensor's type and shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


class RemoteTensor(NamedTuple):
    """A tensor that another rank holds. The training thread must fetch it exactly once."""

    spec: TensorSpec
    fetch: Callable[[], Tensor]


Source = Tensor | RemoteTensor


def spec_of(source: Source) -> TensorSpec:
    if isinstance(source, RemoteTensor):
        return source.spec
    return TensorSpec(source.dtype, tuple(source.shape))


def on_host(source: Source, copy: bool = False) -> Tensor:
    """Its values, contiguous and on the CPU."""
    if isinstance(source, RemoteTensor):
        return source.fetch()
    if source.is_cpu and source.is_contiguous() and not copy:
        return source
    return spec_of(source).empty().copy_(source)


def stream_tensors(
    tensors: Mapping[str, Source],
    codes: Mapping[torch.dtype, str] = DTYPE_CODES,
    metadata: Mapping[str, str] | None = None,
) -> Iterator[bytes | memoryview]:
    """The file's content. Tensors are brought to the host one at a time."""
    specs = {name: spec_of(source) for name, source in tensors.items()}
    # Widest first, so that every tensor is aligned.
    ordered = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name in ordered:
        spec = specs[name]
        entries[name] = {
            "dtype": codes[spec.dtype],
            "shape": list(spec.shape),
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offset += spec.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield _LENGTH.pack(len(header)) + header
    for name in ordered:
        yield from _chunks_of(on_host(tensors[name]))


def read_header(read: Read, file_bytes: int) -> dict[str, TensorSpec]:
    """The tensors in the file's order. No damage can make them add up to more than the file."""
    (length,) = _LENGTH.unpack(read(_LENGTH.size))
    if length > file_bytes:
        raise ValueError("its header is longer than the file")
    specs, offset = {}, 0
    for name, entry in dict(json.loads(read(length))).items():
        spec = specs[name] = TensorSpec(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
        is_valid = all(type(size) is int and size >= 0 for size in spec.shape)
        if not is_valid or entry["data_offsets"] != [offset, offset + spec.nbytes]:
            raise ValueError(f"{name} is out of place")
        offset += spec.nbytes
    if _LENGTH.size + length + offset != file_bytes:
        raise ValueError("its tensors do not fill the file")
    return specs


def read_tensor(read: Read, spec: TensorSpec) -> Tensor:
    tensor = spec.empty()
    for chunk in _chunks_of(tensor):
        chunk[:] = read(len(chunk))
    return tensor


def skip_tensor(read: Read, spec: TensorSpec) -> None:
    for start in range(0, spec.nbytes, CHUNK_BYTES):
        read(min(CHUNK_BYTES, spec.nbytes - start))


def _chunks_of(contiguous: Tensor) -> Iterator[memoryview]:
    memory = as_bytes(contiguous).numpy().data
    for start in range(0, len(memory), CHUNK_BYTES):
        yield memory[start : start + CHUNK_BYTES]
