"""The stand-in notices the mistakes that the other tests rely on it to notice."""

import os
import traceback

import pytest
import torch

from tests import stand_in
from tests.caching import once
from tests.jobs import on_ranks
from tests.launch.support import both_backends


def mixes_with_the_cpu(c):
    torch.ones(2, device=c.device) + torch.ones(2)


def mixes_two_devices(c):
    torch.ones(2, device=c.device) + torch.ones(2, device=f"{c.device.type}:3")


def draws_from_the_cpus_generator(c):
    torch.randperm(3, generator=torch.Generator(), device=c.device)


def pins_an_expanded_tensor(c):
    torch.arange(3).expand(2, -1).pin_memory()


def writes_in_flight(c):
    pending = c.allreduce_async(tensor := torch.ones(2, device=c.device))
    tensor.zero_()
    pending.wait()


def frees_in_flight(c):
    pending = c.allreduce_async(tensor := torch.ones(2, device=c.device))
    tensor.untyped_storage().resize_(0)
    pending.wait()


MISTAKES = {
    mixes_with_the_cpu: "on the same device",
    mixes_two_devices: "on the same device",
    draws_from_the_cpus_generator: "device type for generator",
    pins_an_expanded_tensor: "refers to a single memory location",
    writes_in_flight: "was written while",
    frees_in_flight: "was freed while",
}


def fresh_memory_is_nan(c):
    assert torch.empty(3, device=c.device).isnan().all()


def a_sum_is_nan_until_it_is_waited_for(c):
    pending = c.allreduce_async(tensor := torch.ones(2, device=c.device))
    assert tensor.isnan().all()
    pending.wait()
    assert tensor.tolist() == [2, 2]


def a_copy_to_the_host_is_nan_until_it_has_arrived(c):
    copy = torch.ones(1, device=c.device).to("cpu", non_blocking=True)
    (copied := torch.Event(c.device)).record()
    assert not copied.query() and copy.isnan()
    assert copied.query() and copy == 1


def each_way_of_waiting_is_counted(c):
    device, x = torch.get_device_module(c.device), torch.ones(2, device=c.device)

    def waits(action):
        before = device.host_waits()
        action()
        return device.host_waits() - before

    reading = [x.sum().item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x.equal(x)]
    waiting = [torch.accelerator.synchronize, lambda: torch.ones(2).to(c.device)]
    assert [waits(action) for action in reading + waiting] == [1] * 8
    assert waits(lambda: (x * torch.ones(2).to(c.device, non_blocking=True)).sum()) == 0


def memory_is_counted(c):
    device = torch.get_device_module(c.device)
    before = device.memory_allocated()
    device.reset_peak_memory_stats()
    kept = torch.ones(100, device=c.device) * 2
    assert device.memory_allocated() - before == kept.nbytes
    assert device.max_memory_allocated() - before == 2 * kept.nbytes


def it_has_a_generator_of_its_own(c):
    device, before = torch.get_device_module(c.device), torch.get_rng_state()
    state, first = device.get_rng_state(), torch.rand(3, device=c.device)
    assert not torch.rand(3, device=c.device).equal(first)
    device.set_rng_state(state)
    assert torch.rand(3, device=c.device).equal(first)
    assert torch.get_rng_state().equal(before)


def a_forked_child_cannot_use_it(c):
    if (child := os.fork()) == 0:
        try:
            torch.ones(1, device=c.device)
        except RuntimeError as error:
            os._exit("forked process" in str(error))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


FACTS = [
    fresh_memory_is_nan,
    a_sum_is_nan_until_it_is_waited_for,
    a_copy_to_the_host_is_nan_until_it_has_arrived,
    each_way_of_waiting_is_counted,
    memory_is_counted,
    it_has_a_generator_of_its_own,
    a_forked_child_cannot_use_it,
]


def errors_of_all(collectives, link):
    errors = {}
    for function in *MISTAKES, *FACTS:
        try:
            errors[function] = function(collectives)
        except Exception:
            errors[function] = traceback.format_exc()
    return errors


@once
def errors(backend):
    return on_ranks(errors_of_all, 2, backend, "stand-in")[1]


@pytest.mark.parametrize("mistake", MISTAKES)
@both_backends
def test_a_mistake_is_an_error(backend, mistake):
    assert MISTAKES[mistake] in errors(backend)[mistake]


@pytest.mark.parametrize("fact", FACTS)
@both_backends
def test_it_behaves_as_described(backend, fact):
    assert errors(backend)[fact] is None


def test_a_missing_compiler_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(RuntimeError, match="needs /no/such/compiler"):
        stand_in.build.__wrapped__()
