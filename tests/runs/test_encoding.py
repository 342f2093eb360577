"""Whatever a checkpoint accepts comes back the same, in type and in bits."""

import enum
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import HarnessError
from harness.runs.checkpoints import CheckpointStore
from harness.runs.store.encoding import decode, encode

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|experimental)")


@pytest.fixture(scope="module")
def round_trip():
    store = CheckpointStore("memory://test-encoding")

    def through_store(value):
        store.save(1, {"trial": value}, metric=None, info={})
        return store.latest().load("trial")

    return through_store


def bits(tensor):
    return tensor.resolve_conj().contiguous().flatten().view(torch.uint8).tolist()


keys = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=3)
values = st.recursive(
    keys | st.floats() | st.complex_numbers(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(keys | st.tuples(keys, keys) | st.just("type"), inner)
        | st.lists(inner).map(lambda items: deque(items, maxlen=3))
    ),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(value=values)
def test_plain_values_keep_their_type_and_value(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({30: 2}),
        defaultdict(dict, a={}),
        OrderedDict(b=1, a=2),
        {1, 2},
        frozenset({3}),
        bytearray(b"x"),
        [-0.0, -math.inf, 2**200, "NaN"],
        [torch.Size([2]), torch.bfloat16, torch.device("cuda:1")],
        [np.float64(0.1), np.float32(0.1), np.int8(3), np.bool_(True), np.str_("a")],
        [np.arange(6).reshape(2, 3).T, np.array(1.5), np.zeros((0, 2)), np.array(["a", "bc"])],
        np.random.RandomState(0).get_state(),
        random.Random(0).getstate(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_containers_and_arrays_come_back_as_they_were(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "dtype",
    "float64 float16 bfloat16 float8_e4m3fn complex64 complex128 int64 uint16 uint8 bool".split(),  # noqa: SIM905
)
def test_tensors_of_any_type_keep_their_bits(round_trip, dtype):
    dtype = getattr(torch, dtype)
    tensors = [(torch.rand(shape) * 9).to(dtype) for shape in [(), (0, 3), (3, 1), (3, 5)]]
    tensors += [tensors[-1].T, tensors[-1][:, ::2], tensors[-1].conj()]
    for loaded, tensor in zip(round_trip(tensors), tensors, strict=True):
        assert (loaded.dtype, loaded.shape) == (dtype, tensor.shape)
        assert not tensor.numel() or bits(loaded.clone()) == bits(tensor.clone())


def test_ties_layouts_and_module_versions_survive(round_trip):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 2), torch.nn.Conv2d(3, 3, 2))
    model.append(torch.nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
    model[1].weight = model[0].weight
    state = model.state_dict()
    loaded = round_trip(state)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_stride=True)
    assert loaded["0.weight"] is loaded["1.weight"]
    assert loaded._metadata == state._metadata


def test_equal_tensors_and_keys_that_print_alike_stay_apart(round_trip):
    loaded = round_trip({1: torch.ones(2), "1": torch.ones(2), "a/b": torch.zeros(1).expand(4)})
    loaded[1] += 1
    assert [tensor.tolist() for tensor in loaded.values()] == [[2, 2], [1, 1], [0, 0, 0, 0]]


def test_sparse_tensors_keep_their_layout_and_duplicates(round_trip):
    repeated = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    dense = torch.eye(4)
    tensors = [repeated, dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))]
    loaded = round_trip(tensors)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert loaded[0]._values().tolist() == [1, 2, 3]
    assert [tensor.is_coalesced() for tensor in loaded[:2]] == [False, True]


@pytest.mark.parametrize(
    "value",
    [
        object(),
        torch.nn.ReLU(),
        np.array([None]),
        namedtuple("Pair", "a b")(1, 2),
        enum.IntEnum("Phase", "warm")(1),
        defaultdict(lambda: 1),
        {torch.ones(1): 1},
        torch.empty(1, device="meta"),
        torch.nn.UninitializedParameter(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_need_a_pickle_is_refused_by_its_key_path(value):
    with pytest.raises(HarnessError, match=r"Cannot checkpoint trial\['cache'\]\[1\]: it is a"):
        encode({"cache": [0, value]}, "trial")


def test_state_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(HarnessError, match="contains itself"):
        encode(loop, "trial")


@pytest.mark.parametrize(
    "tree",
    [{"type": "print", "items": []}, {"type": "defaultdict", "items": [], "default": "print"}],
)
def test_a_tree_cannot_name_code(tree):
    with pytest.raises((ValueError, KeyError), match="print"):
        decode(tree, {})


def test_weights_can_be_read_by_safetensors_alone(tmp_path):
    state = {"flag": torch.tensor([True]), "weight": torch.rand(3, dtype=torch.float64)}
    store = CheckpointStore(tmp_path)
    location = store.save(1, {"models": [state]}, metric=None, info={})
    store.wait()
    found = safetensors.torch.load_file(f"{location}/models.safetensors")
    torch.testing.assert_close(found, {f"models/0/{key}": value for key, value in state.items()})
