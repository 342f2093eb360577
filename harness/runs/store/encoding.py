"""Nested state as a JSON tree and a flat set of tensors, and back.

Lists, strings, finite numbers, booleans and None are themselves. Everything else is an object
whose `type` is one of a fixed few: the tree never names code to import or call.

Those are dict, OrderedDict, Counter, defaultdict of a built-in type, tuple, set, frozenset, deque,
complex, bytes, bytearray, torch's Size, dtype and device, tensors that are not quantized, and
NumPy's arrays and scalars, except object and structured ones. Ties and memory formats are kept;
overlapping views come back separate.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from harness.collectives.base import as_bytes
from harness.errors import HarnessError
from harness.runs.store.tensor_file import (
    DTYPE_CODES,
    RemoteTensor,
    Source,
    TensorSpec,
    on_host,
    spec_of,
)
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
_SPARSE = {"sparse_coo", *_COMPRESSED}


@dataclass(frozen=True)
class Snapshot:
    """Some state, encoded. Its tensors are the state's own until it is `copied`."""

    tree: Any
    tensors: dict[str, Source]
    frozen: list[dict[str, Source]] = field(default_factory=list)
    """More tensors, in groups that are likely to be the same at the next checkpoint."""
    is_copy: bool = False

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: spec_of(source) for name, source in self._all().items()}

    @property
    def remote(self) -> list[RemoteTensor]:
        return [each for each in self.tensors.values() if isinstance(each, RemoteTensor)]

    def read(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """These tensors, in the order of `specs`."""
        return ((name, on_host(each)) for name, each in self._all().items() if name in names)

    def copied(self, elsewhere: Mapping[torch.Tensor, Source] = {}) -> Snapshot:
        """On the host, sharing no memory with the state. Some may be copied `elsewhere` already."""
        if self.is_copy:
            return self
        known = {_identity(tensor): copy for tensor, copy in elsewhere.items()}

        def copy(source: Source) -> Source:
            found = known.get(_identity(source)) if isinstance(source, torch.Tensor) else None
            return on_host(source, copy=True) if found is None else found

        tensors = {name: copy(each) for name, each in self.tensors.items()}
        frozen = [Snapshot(None, group).copied().tensors for group in self.frozen]
        return Snapshot(self.tree, tensors, frozen, is_copy=not elsewhere)

    def _all(self) -> dict[str, Source]:
        groups = self.tensors, *self.frozen
        return {name: source for group in groups for name, source in group.items()}


@dataclass(frozen=True)
class Placeholder:
    """Stands in a decoded value for a tensor or an array whose values were not given."""

    names: tuple[str, ...]
    """Of the stored tensors that it is made from. A sparse one has several."""
    node: Node = field(compare=False, repr=False)
    sources: Mapping[str, Source] = field(compare=False, repr=False)
    """Where those are, if that is known. It can then be encoded again."""

    @property
    def is_dense(self) -> bool:
        return bool(self.node["type"] == "tensor")


def encode(value: Any, name: str, frozen: Sequence[Sequence[torch.Tensor]] = ()) -> Snapshot:
    """`name` starts the key path in the error for something that cannot be stored."""
    encoder = _Encoder(frozen)
    try:
        tree = encoder.encode(value, (name,))
    except RecursionError:
        raise HarnessError(f"Cannot checkpoint {name}: it contains itself.") from None
    return Snapshot(tree, encoder.tensors, [group for group in encoder.frozen if group])


def decode(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild what was encoded, around tensors that have been `unpacked`."""
    return _Decoder(tensors, {}).decode(tree)


def outline(tree: Any, sources: Mapping[str, Source] = {}) -> tuple[Any, dict[str, Node]]:
    """What was encoded, with placeholders; and the node of each stored tensor."""
    decoder = _Decoder({}, sources)
    return decoder.decode(tree), decoder.missing


def unpacked(node: Node, stored: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """With the type and layout that it had. One from an accelerator goes to `device`, if given."""
    if node["type"] != "tensor":
        return stored
    if "dtype" in node:
        stored = stored.view(_DTYPES[node["dtype"]]).reshape(node["shape"])
    device = _beside(device, node["device"]) if device and "device" in node else stored.device
    if device == stored.device and "stride" not in node:
        return stored
    stride = node.get("stride", stored.stride())
    return torch.empty_strided(stored.shape, stride, dtype=stored.dtype, device=device).copy_(
        stored
    )


def _distance_from_own(device: torch.device) -> int:
    """An accelerator's number counts from the rank's own, since another rank may load it."""
    module = torch.get_device_module(device)
    return device.index - module.current_device() if module.device_count() > 1 else 0


def _beside(own: torch.device, distance: int) -> torch.device:
    if not distance or own.type == "cpu":
        return own
    count = torch.get_device_module(own).device_count()
    return torch.device(own.type, ((own.index or 0) + distance) % count)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _Encoder:
    """Builds the tree, and collects the tensors."""

    def __init__(self, frozen: Sequence[Sequence[torch.Tensor]]) -> None:
        self.tensors: dict[str, Source] = {}
        self.frozen: list[dict[str, Source]] = [{} for _ in frozen]
        pairs = zip(frozen, self.frozen, strict=True)
        self._groups = {_identity(each): group for members, group in pairs for each in members}
        self._names: set[str] = set()
        # Holding each original keeps its address from being used again meanwhile.
        self._seen: dict[Any, tuple[Source, Node]] = {}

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
        if kind is Placeholder:
            return self._renamed(value.node, value.sources, path)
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
        identity = _identity(tensor)
        if identity not in self._seen or not tensor.numel():
            self._seen[identity] = tensor, self._dense(tensor, path)
        return self._seen[identity][1]

    def _dense(self, tensor: torch.Tensor, path: KeyPath) -> Node:
        node: Node = {"type": "tensor"}
        stored = tensor
        if tensor.dtype not in DTYPE_CODES:
            node |= {"dtype": _torch_name(tensor.dtype), "shape": list(tensor.shape)}
            stored = as_bytes(tensor.contiguous())
        if not tensor.is_contiguous():
            # Kernels may round differently in another layout, such as channels_last.
            node["stride"] = list(torch.empty_like(tensor, device="meta").stride())
        if not tensor.is_cpu:
            node["device"] = _distance_from_own(tensor.device)
        return node | {"name": self._keep(stored, path, self._groups.get(_identity(tensor)))}

    def _renamed(self, node: Node, sources: Mapping[str, Source], path: KeyPath) -> Node:
        """A node from another tree."""
        if "name" not in node:
            pieces = enumerate(node["items"])
            return node | {"items": [self._renamed(n, sources, (*path, at)) for at, n in pieces]}
        if id(source := sources[node["name"]]) not in self._seen:
            self._seen[id(source)] = source, node | {"name": self._keep(source, path)}
        return self._seen[id(source)][1]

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

    def _keep(self, tensor: Source, path: KeyPath, group: dict[str, Source] | None = None) -> str:
        # A frozen tensor has the same name in every part, so that they can share its file.
        name = "/".join(map(str, path if group is None else ("frozen", *path[1:])))
        if name in self._names:
            name += f"#{len(self._names)}"
        self._names.add(name)
        (self.tensors if group is None else group)[name] = tensor
        return name


class _Decoder:
    """Rebuilds a value from its tree and its tensors. Tied tensors stay tied."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], sources: Mapping[str, Source]) -> None:
        self._tensors, self._sources = tensors, sources
        self.missing: dict[str, Node] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if (pieces := _pieces(node)) and not pieces.keys() <= self._tensors.keys():
            self.missing |= pieces
            return Placeholder(tuple(pieces), node, self._sources)
        match node["type"]:
            case "tensor":
                return self._tensors[node["name"]]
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
            case kind if kind in _SPARSE:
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
        memory = self._tensors[node["name"]].numpy().data
        return np.frombuffer(memory, node["dtype"]).reshape(node["shape"]).copy()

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


def _pieces(node: Node) -> dict[str, Node]:
    """The stored tensors that a tensor or an array is made from."""
    if node["type"] in _SPARSE:
        return {piece["name"]: piece for piece in node["items"]}
    return {node["name"]: node} if "name" in node else {}


def _unstorable(path: KeyPath, what: str) -> HarnessError:
    where = path[0] + "".join(f"[{key!r}]" for key in path[1:])
    return HarnessError(
        f"Cannot checkpoint {where}: it is {what}. Checkpoints hold no pickles, so give it as "
        "tensors, arrays, numbers, strings, and plain dicts, lists, tuples or sets of those."
    )
