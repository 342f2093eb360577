"""What is particular to sums through shared memory. `test_contract.py` has the rest."""

import os
import resource
import time
from functools import partial, reduce
from multiprocessing import get_context

import pytest
import torch

from harness.collectives import CollectiveError
from harness.collectives.shared_memory import SharedSums
from harness.launch.ranks import Placement, launch

LENGTHS = [1, 7, 40_001, 2**18, 2**18 + 1, 900_003]  # around the sizes at which the method changes


def term(rank, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank))


def sums_in_the_order_of_the_ranks(c):
    tensors = [term(c.rank, length) for length in LENGTHS * 2]
    for pending in [c.allreduce_async(tensor) for tensor in tensors]:
        pending.wait()
    terms = ([term(rank, len(tensor)) for rank in range(c.size)] for tensor in tensors)
    return all(map(torch.equal, tensors, map(partial(reduce, torch.add), terms)))


def rounds_bfloat16_once(c):
    c.allreduce(total := term(c.rank, 999).bfloat16())
    terms = (term(rank, 999).bfloat16().float() for rank in range(c.size))
    return torch.equal(total, sum(terms).bfloat16())


def waits_on_either_side_of_another_operation(c):
    pending = c.allreduce_async(total := torch.ones(1))
    if c.rank:
        pending.wait()
    ranks = c.allgather_object(c.rank)
    pending.wait()
    return total.item() == len(ranks)


def failure_of(sums, tensor):
    try:
        sums.allreduce(tensor).wait()
    except CollectiveError as error:
        return str(error)


def refuses_tensors_that_differ(c):
    tensor = torch.zeros(4 if c.rank == c.size - 1 else 5)
    found = c.allgather_object(failure_of(SharedSums.connect(c), tensor))
    return all(found) and any("another tensor" in each for each in found)


def notices_a_rank_that_has_gone_but_left_a_child(c):
    sums = SharedSums.connect(c)
    if c.rank:
        failure = failure_of(sums, torch.zeros(1))
        c.barrier()
        return "has gone" in failure
    (child := get_context("fork").Process(target=time.sleep, args=[600])).start()
    sums.close()
    c.barrier()
    child.kill()
    child.join()
    child.close()
    return True


def is_given_up_by_all_if_one_cannot_have_it(c):
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), os.listdir("/proc/self/fd")
    if c.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    sums = SharedSums.connect(c)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return sums is None and os.listdir("/proc/self/fd") == before


def works_on_a_python_without_memfd(c):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "memfd_create", raising=False)
        sums = SharedSums.connect(c)
    sums.allreduce(total := torch.ones(1)).wait()
    sums.close()
    return total.item() == c.size


def leaves_no_file_open(c):
    before = os.listdir("/proc/self/fd")
    SharedSums.connect(c).close()
    return os.listdir("/proc/self/fd") == before


CHECKS = [
    sums_in_the_order_of_the_ranks,
    rounds_bfloat16_once,
    leaves_no_file_open,
    works_on_a_python_without_memfd,
    waits_on_either_side_of_another_operation,
    refuses_tensors_that_differ,
    notices_a_rank_that_has_gone_but_left_a_child,
    is_given_up_by_all_if_one_cannot_have_it,
]


def check_all(c, link):
    assert c.local_sums
    return {check.__name__: c.allgather_object(check(c)) for check in CHECKS}


@pytest.fixture(scope="module", params=[2, 5])
def checked(request):
    placement = Placement(request.param, "torch", "cpu", shared_memory=True, timeout=60)
    return launch(check_all, placement)[0]


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_it(checked, name):
    assert all(checked[name])


@pytest.mark.parametrize(
    ("backend", "setting", "is_used"),
    [("auto", None, True), ("auto", False, False), ("horovod", None, False), ("torch", True, True)],
)
def test_a_named_back_end_sums_everything_unless_told_otherwise(backend, setting, is_used):
    assert Placement(2, backend, shared_memory=setting).wants_shared_memory is is_used
