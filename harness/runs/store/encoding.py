"""Nested state as a JSON tree and a flat set of tensors, and back.

Lists, strings, finite numbers, booleans and None are themselves. Everything else is an object
whose `type` is one of a fixed few: the tree never names code to import or call.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.collectives.base import as_bytes
from harness.errors import HarnessError
from harness.runs.store.tensor_file import DTYPE_CODES
from optimizer_registry.errors import KeyPath

Node = dict[str, Any]


def _by_name(*types: type) -> dict[str, Any]:
    return {each.__name__: each for each in types}


def _torch_name(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


_MAPPINGS = _by_name(dict, OrderedDict, Counter, defaultdict)
_COLLECTIONS = _by_name(tuple, set, frozenset, deque, torch.Size)
_BYTES = _by_name(bytes, bytearray)
_DEFAULT_FACTORIES = _by_name(dict, list, set, tuple, deque, int, float, bool, str, OrderedDict)
_DTYPES = {_torch_name(each): each for each in vars(torch).values() if type(each) is torch.dtype}
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED = {
    _torch_name(each): each for each in (*_COMPRESSED_ROWS, torch.sparse_csc, torch.sparse_bsc)
}


@dataclass(frozen=True)
class Snapshot:
    """A copy of some state that shares no memory with it."""

    tree: Any
    tensors: dict[str, torch.Tensor]


def encode(value: Any, name: str) -> Snapshot:
    """Copy `value`. `name` starts the key path in the error for something that cannot be stored."""
    encoder = _Encoder()
    try:
        return Snapshot(encoder.encode(value, (name,)), encoder.tensors)
    except RecursionError:
        raise HarnessError(f"Cannot checkpoint {name}: it contains itself.") from None


def decode(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild what was encoded, with its tensors on the CPU."""
    return _Decoder(tensors).decode(tree)


class _Encoder:
    """Builds the tree, and collects a copy of each tensor."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        # Holding each original keeps its address from being used again meanwhile.
        self._seen: dict[tuple[Any, ...], tuple[torch.Tensor, Node]] = {}

    def encode(self, value: Any, path: KeyPath) -> Any:
        # Exact types only: a subclass would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"type": "float", "value": repr(value)}
        if kind is list:
            return self._items(value, path)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        if kind in _MAPPINGS.values():
            return self._mapping(value, path)
        if kind in _COLLECTIONS.values():
            limit = {"maxlen": value.maxlen} if kind is deque else {}
            return {"type": kind.__name__, "items": self._items(value, path), **limit}
        if kind in _BYTES.values():
            return {"type": kind.__name__, "value": base64.b64encode(value).decode()}
        if kind is complex:
            return {"type": "complex", "value": repr(value)}
        if kind in (torch.dtype, torch.device):
            return {"type": kind.__name__, "value": _torch_name(value)}
        raise _unstorable(path, f"a {kind.__module__}.{kind.__qualname__}")

    def _items(self, items: Any, path: KeyPath) -> list[Any]:
        return [self.encode(item, (*path, index)) for index, item in enumerate(items)]

    def _mapping(self, mapping: Any, path: KeyPath) -> Node:
        node: Node = {"type": type(mapping).__name__, "items": []}
        for key, value in mapping.items():
            if isinstance(key, torch.Tensor):
                raise _unstorable(path, "a dict whose keys are tensors")
            node["items"].append([self.encode(key, path), self.encode(value, (*path, key))])
        if hasattr(mapping, "_metadata"):  # A module's state dict keeps its layers' versions here.
            node["metadata"] = self.encode(mapping._metadata, (*path, "_metadata"))  # noqa: SLF001
        if factory := getattr(mapping, "default_factory", None):
            if factory not in _DEFAULT_FACTORIES.values():
                raise _unstorable(path, f"a defaultdict of {factory!r}")
            node["default"] = factory.__name__
        return node

    def _array(self, value: np.ndarray | np.generic, path: KeyPath) -> Node:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcmMSU":
            raise _unstorable(path, f"a NumPy array of {array.dtype}")
        memory = np.frombuffer(array.tobytes(), np.uint8).copy()
        return {
            "type": "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar",
            "name": self._keep(torch.from_numpy(memory), path),
            "dtype": array.dtype.str,
            "shape": list(array.shape),
        }

    def _tensor(self, tensor: torch.Tensor, path: KeyPath) -> Node:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise _unstorable(path, "a tensor that has no values yet")
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            raise _unstorable(path, "a quantized, nested or MKL-DNN tensor")
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            return self._sparse(tensor, path)
        tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity not in self._seen or not tensor.numel():
            self._seen[identity] = tensor, self._dense(tensor, path)
        return self._seen[identity][1]

    def _dense(self, tensor: torch.Tensor, path: KeyPath) -> Node:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        node: Node = {"type": "tensor"}
        if copy.dtype not in DTYPE_CODES:
            node |= {"dtype": _torch_name(copy.dtype), "shape": list(copy.shape)}
            copy = as_bytes(copy)
        if not tensor.is_contiguous():
            # Kernels may round differently in another layout, such as channels_last.
            node["stride"] = list(torch.empty_like(tensor, device="meta").stride())
        return node | {"name": self._keep(copy, path)}

    def _sparse(self, tensor: torch.Tensor, path: KeyPath) -> Node:
        node: Node = {"type": _torch_name(tensor.layout), "shape": list(tensor.shape)}
        if tensor.layout == torch.sparse_coo:
            # Not coalesced here, as that would change the order of later sums.
            node["coalesced"] = tensor.is_coalesced()
            pieces = [tensor._indices(), tensor._values()]
        elif tensor.layout in _COMPRESSED_ROWS:
            pieces = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            pieces = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return node | {"items": self._items(pieces, path)}

    def _keep(self, tensor: torch.Tensor, path: KeyPath) -> str:
        name = "/".join(map(str, path))
        if name in self.tensors:
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name


class _Decoder:
    """Rebuilds a value from its tree and its tensors."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._stored = tensors
        self._rebuilt: dict[str, torch.Tensor] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "tensor":
                return self._tensor(node)
            case "ndarray":
                return self._array(node)
            case "numpy_scalar":
                return self._array(node)[()]
            case "float":
                return float(node["value"])
            case "complex":
                return complex(node["value"])
            case "dtype":
                return _DTYPES[node["value"]]
            case "device":
                return torch.device(node["value"])
            case "deque":
                return deque(self.decode(node["items"]), node["maxlen"])
            case kind if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self.decode(node["items"]))
            case kind if kind in _MAPPINGS:
                return self._mapping(node)
            case kind if kind in _BYTES:
                return _BYTES[kind](base64.b64decode(node["value"]))
            case kind if kind == "sparse_coo" or kind in _COMPRESSED:
                return self._sparse(node)
        raise ValueError(f"unknown type {node['type']!r}")

    def _mapping(self, node: Node) -> Any:
        mapping = _MAPPINGS[node["type"]]()
        for key, value in self.decode(node["items"]):
            mapping[key] = value
        if "metadata" in node:
            mapping._metadata = self.decode(node["metadata"])  # noqa: SLF001
        if "default" in node:
            mapping.default_factory = _DEFAULT_FACTORIES[node["default"]]
        return mapping

    def _array(self, node: Node) -> np.ndarray:
        memory = self._stored[node["name"]].numpy().tobytes()
        return np.frombuffer(memory, node["dtype"]).reshape(node["shape"]).copy()

    def _tensor(self, node: Node) -> torch.Tensor:
        name = node["name"]
        if name not in self._rebuilt:  # Tied tensors stay tied.
            stored = self._stored[name]
            if "dtype" in node:
                stored = stored.view(_DTYPES[node["dtype"]]).reshape(node["shape"])
            stride = node.get("stride", stored.stride())
            empty = torch.empty_strided(stored.shape, stride, dtype=stored.dtype, device="cpu")
            self._rebuilt[name] = empty.copy_(stored)
        return self._rebuilt[name]

    def _sparse(self, node: Node) -> torch.Tensor:
        *indices, values = self.decode(node["items"])
        shape = node["shape"]
        if node["type"] == "sparse_coo":
            return torch.sparse_coo_tensor(
                indices[0], values, shape, is_coalesced=node["coalesced"], check_invariants=True
            )
        layout = _COMPRESSED[node["type"]]
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, shape, layout=layout, check_invariants=True
        )


def _unstorable(path: KeyPath, what: str) -> HarnessError:
    where = path[0] + "".join(f"[{key!r}]" for key in path[1:])
    return HarnessError(
        f"Cannot checkpoint {where}: it is {what}. Checkpoints hold no pickles, so give it as "
        "tensors, arrays, numbers, strings, and plain dicts, lists, tuples or sets of those."
    )
