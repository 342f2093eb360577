"""Safetensors files, written as a stream.

The library writes either to a local path or to one `bytes` object, a further copy of the whole
state. A stream goes to any storage, is hashed on the way, and lets the training thread run.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping

import torch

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
CHUNK_BYTES = 1 << 24


def stream_tensors(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The file's content, for contiguous CPU tensors whose types are in `DTYPE_CODES`."""
    # Widest first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries, offset = {}, 0
    for name, tensor in ordered:
        entries[name] = {
            "dtype": DTYPE_CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield struct.pack("<Q", len(header)) + header
    for _, tensor in ordered:
        memory = as_bytes(tensor).numpy().data
        for start in range(0, len(memory), CHUNK_BYTES):
            yield memory[start : start + CHUNK_BYTES]
