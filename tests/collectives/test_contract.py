"""One suite for all three implementations, on real processes."""

from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.collectives import base
from harness.launch.ranks import Placement
from tests.group import Group

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64]


@pytest.fixture(
    scope="module",
    ids=lambda param: "-".join(map(str, param)),
    params=[("single", 1, False), ("torch", 3, False), ("horovod", 3, False), ("horovod", 3, True)],
)
def group(request):
    name, ranks, shared_memory = request.param
    placement = Placement(ranks, name if ranks > 1 else "auto", "cpu", shared_memory=shared_memory)
    with closing(Group(placement)) as group:
        yield group


def test_each_rank_knows_its_place(group):
    places = group.run(
        lambda c: (c.name, c.device.type, c.rank, c.size, c.local_rank, c.local_size, c.cross_size)
    )
    size = group.size
    assert places == [(group.name, group.device, rank, size, rank, size, 1) for rank in range(size)]


@settings(max_examples=15)
@given(dtype=st.sampled_from(DTYPES), shape=st.lists(st.integers(0, 5), max_size=3))
def test_allreduce_sums_in_place(group, dtype, shape):
    generator = torch.Generator().manual_seed(0)
    terms = torch.randint(-40, 40, (group.size, *shape), generator=generator).to(dtype)

    def reduce(c):
        tensor = terms[c.rank].to(c.device, copy=True)
        c.allreduce(tensor)
        return tensor.cpu()

    for total in group.run(reduce):
        torch.testing.assert_close(total, terms.sum(0), rtol=0, atol=0)


def test_sums_have_the_same_bits_on_all_ranks_whatever_the_timing(group):
    def reduce_in_bursts(c, pause):
        import time

        generator = torch.Generator().manual_seed(c.rank)
        tensors = [torch.randn(1001, generator=generator).to(c.device) for _ in range(6)]
        pending = []
        for tensor in tensors:
            pending.append(c.allreduce_async(tensor))
            time.sleep(pause * c.rank)
        for each in pending:
            each.wait()
        return torch.cat(tensors).cpu()

    together = group.run(lambda c: reduce_in_bursts(c, 0))
    apart = group.run(lambda c: reduce_in_bursts(c, 0.01))
    assert all(torch.equal(total, together[0]) for total in together + apart)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_sums_can_be_in_flight_and_awaited_in_any_order(group, dtype):
    def reduce(c):
        tensors = [torch.full((4,), i + c.rank, dtype=dtype, device=c.device) for i in range(40)]
        pending = [c.allreduce_async(tensor) for tensor in tensors]
        for each in (pending[::-1] if c.rank else pending) * 2:
            each.wait()
        return [tensor[0].item() for tensor in tensors]

    expected = [sum(i + rank for rank in range(group.size)) for i in range(40)]
    assert group.run(reduce) == [expected] * group.size


def test_a_sum_can_start_inside_backward(group):
    def reduce(c):
        weight, pending = torch.ones(3, device=c.device, requires_grad=True), []
        weight.register_post_accumulate_grad_hook(
            lambda leaf: pending.append(c.allreduce_async(leaf.grad))
        )
        (weight * (c.rank + 1)).sum().backward()
        pending[0].wait()
        return weight.grad.tolist()

    assert group.run(reduce) == [[sum(range(group.size + 1))] * 3] * group.size


def test_a_long_sum_travels_in_pieces(group):
    def reduce(c):
        tensor = torch.arange(100.0, device=c.device).reshape(4, 25) * (c.rank + 1)
        usual, base.MAX_MESSAGE_BYTES = base.MAX_MESSAGE_BYTES, 120
        c.allreduce(tensor)
        base.MAX_MESSAGE_BYTES = usual
        return tensor.flatten().tolist()

    factor = sum(range(group.size + 1))
    assert group.run(reduce) == [[factor * i for i in range(100)]] * group.size


def test_long_bfloat16_sums_are_right_and_need_no_rank_to_be_waiting(group):
    def term(rank, number):
        generator = torch.Generator().manual_seed(10 * rank + number)
        return torch.randint(-40, 40, (2**19 + 5,), generator=generator).bfloat16()

    def reduce(c):
        with torch.inference_mode():
            tensors = [term(c.rank, number).to(c.device) for number in range(3)]
        pending = [c.allreduce_async(tensor) for tensor in tensors]
        if c.rank == 0:
            pending[2].wait()
        c.barrier()
        for each in pending:
            each.wait()
        sums = [sum(term(rank, number) for rank in range(c.size)) for number in range(3)]
        return list(map(torch.equal, [tensor.cpu() for tensor in tensors], sums))

    assert group.run(reduce) == [[True] * 3] * group.size


def test_complex_numbers_are_summed(group):
    def reduce(c):
        c.allreduce(tensor := torch.full((2,), 1 + 2j, device=c.device))
        return tensor.tolist()

    assert group.run(reduce) == [[(1 + 2j) * group.size] * 2] * group.size


def test_every_operation_works_in_inference_mode(group):
    def exchange(c):
        with torch.inference_mode():
            total, copy = torch.full((2, 1), c.rank + 1, device=c.device)
            parts = c.allgather(total)
            c.allreduce(total)
            c.broadcast(copy)
            return total.item(), copy.item(), torch.cat(parts).tolist(), c.gather_object(c.rank + 1)

    terms = list(range(1, group.size + 1))
    assert group.run(exchange)[0] == (sum(terms), 1, terms, terms)


def test_tensors_inside_objects_arrive_on_the_receivers_device(group):
    def exchange(c):
        sent = c.allgather_object({"count": torch.tensor([c.rank], device=c.device)})
        counts = torch.cat([each["count"] for each in sent])
        return counts.device == c.device, counts.tolist()

    assert group.run(exchange) == [(True, list(range(group.size)))] * group.size


def test_bytes_are_counted_when_they_are_sent(group):
    def reduce(c):
        before = c.bytes_reduced
        c.allreduce(torch.zeros(10, dtype=torch.float64))
        return c.bytes_reduced - before

    assert group.run(reduce)[0] == (80 if group.size > 1 else 0)


def test_a_strided_tensor_is_refused_rather_than_summed_in_a_copy(group):
    def reduce(c):
        try:
            c.allreduce(torch.zeros(2, 3).t())
        except ValueError as error:
            return str(error)

    assert "contiguous" in group.run(reduce)[0]


LAYOUTS = {
    "scalar": lambda x: x[0, 0, 0, 0].clone(),
    "empty": lambda x: x[:0],
    "bool": lambda x: x > 0,
    "bfloat16": lambda x: x.bfloat16(),
    "complex": lambda x: torch.complex(x, -x),
    "transposed": lambda x: x.transpose(1, 3),
    "sliced": lambda x: x[:, :, ::2],
    "expanded": lambda x: x[:1].expand(5, -1, -1, -1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sparse": lambda x: x.relu().to_sparse(),
    "parameter": lambda x: torch.nn.Parameter(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcast_overwrites_any_dtype_and_layout(group, layout):
    make, root = LAYOUTS[layout], group.size - 1
    values = torch.randn(group.size, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))

    def broadcast(c):
        tensor = make(values[c.rank].to(c.device))
        c.broadcast(tensor, root)
        return tensor.detach().to_dense().cpu()

    for received in group.run(broadcast):
        assert torch.equal(received, make(values[root]).to_dense())


@settings(max_examples=15)
@given(
    dtype=st.sampled_from([*DTYPES, torch.bool]),
    rows=st.lists(st.integers(0, 3), min_size=3, max_size=3),
    rest=st.lists(st.integers(0, 3), max_size=2),
)
def test_allgather_takes_any_number_of_rows(group, dtype, rows, rest):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randint(9, (n, *rest), generator=generator).to(dtype) for n in rows]
    results = group.run(lambda c: [t.cpu() for t in c.allgather(tensors[c.rank].to(c.device))])
    for gathered in results:
        torch.testing.assert_close(gathered, tensors[: group.size], rtol=0, atol=0)


def test_allgather_takes_scalars(group):
    gathered = group.run(lambda c: c.allgather(torch.tensor(c.rank / 2)))[-1]
    assert [scalar.tolist() for scalar in gathered] == [rank / 2 for rank in range(group.size)]


@pytest.mark.parametrize("message_bytes", [base.MAX_MESSAGE_BYTES, 300])
def test_objects_of_any_size_arrive_whole(group, message_bytes):
    objects = [{"rank": rank, "text": "é" * 200 * rank} for rank in range(group.size)]

    def exchange(c):
        usual, base.MAX_MESSAGE_BYTES = base.MAX_MESSAGE_BYTES, message_bytes
        mine = objects[c.rank]
        got = c.allgather_object(mine), c.gather_object(mine), c.broadcast_object(mine, c.size - 1)
        base.MAX_MESSAGE_BYTES = usual
        return got

    for rank, received in enumerate(group.run(exchange)):
        assert received == (objects, None if rank else objects, objects[-1])


def test_no_rank_passes_a_barrier_before_all_have_reached_it(group, tmp_path):
    def arrive(c):
        import time

        time.sleep(0.1 * c.rank)
        (tmp_path / str(c.rank)).touch()
        c.barrier()
        return len(list(tmp_path.iterdir()))

    assert group.run(arrive) == [group.size] * group.size
