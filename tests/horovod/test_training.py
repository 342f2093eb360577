"""Scripts end with the serial loop's weights, and with Horovod's wherever those are right."""

import inspect
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.horovod import scripts


def named(function):
    return function.__name__


def assert_all_have(expected, by_rank, tolerance=1e-9):
    torch.testing.assert_close(by_rank[0], expected, rtol=0, atol=tolerance)
    assert all(torch.equal(each, by_rank[0]) for each in by_rank)


@pytest.mark.parametrize("script", scripts.RIGHT_IN_HOROVOD + scripts.WRONG_IN_HOROVOD, ids=named)
def test_a_script_gets_the_serial_loops_weights_and_hears_nothing(ranks, script):
    found, told = ranks.run(script)
    assert_all_have(script(None), found)
    assert told == ("", "", "")


@pytest.mark.parametrize("script", scripts.RIGHT_IN_HOROVOD, ids=named)
def test_a_script_gets_horovods_weights(ranks, script):
    assert_all_have(ranks.run_in_horovod(script)[0], ranks.run(script)[0])


@pytest.mark.parametrize(
    "script",
    [
        scripts.several_buckets,
        scripts.a_collective_after_a_skipped_pass,
        scripts.validation_of_uneven_length,
    ],
    ids=named,
)
def test_without_shared_memory_all_goes_over_horovod(ranks, script):
    def as_on_several_machines(hvd):
        from harness.horovod.ranks import ranks as own

        sums, own._on_cpu.local_sums = own._on_cpu.local_sums, None
        assert sums
        try:
            return script(hvd)
        finally:
            own._on_cpu.local_sums = sums

    assert_all_have(script(None), ranks.run(as_on_several_machines)[0])


STEPS = st.tuples(st.integers(1, 3), st.tuples(*[st.integers(0, 3)] * 3), st.booleans())


@settings(max_examples=15)
@given(st.lists(STEPS, min_size=2, max_size=6), st.booleans())
def test_ranks_may_make_any_passes_up_to_those_announced(ranks, steps, sums):
    found, told = ranks.run(lambda hvd: scripts.program(hvd, steps, sums))
    assert_all_have(scripts.program(None, steps, sums), found)
    assert told == ("", "", "")


def test_ranks_that_project_in_different_orders_keep_equal_weights(ranks):
    found, _ = ranks.run(lambda hvd: scripts.pcgrad(hvd, seed=hvd.rank()))
    assert_all_have(found[0], found)
    assert not torch.allclose(found[0], scripts.pcgrad(None))


def test_fp16_compression_rounds_as_little_as_horovods(ranks):
    def compressed(hvd):
        model = scripts.network(hvd)
        options = {"compression": hvd.Compression.fp16}
        return scripts.train(
            hvd, model, scripts.distributed(hvd, scripts.sgd(model), model, **options)
        )

    exact, (ours, _) = scripts.plain(None), ranks.run(compressed)
    theirs = ranks.run_in_horovod(compressed)[0]
    assert_all_have(theirs, ours, tolerance=1e-3)
    assert 1e-7 < (ours[0] - exact).norm() < 3 * (theirs - exact).norm()


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_gradients_are_sent_once_a_step(ranks, keeps_graph):
    def script(hvd):
        from harness.horovod.driver import driver

        model = scripts.network(hvd, widths=(4, 500, 3))
        optimizer, sent = scripts.distributed(hvd, scripts.sgd(model), model), [0]
        for passes, made in (2, 2), (4, 4), (1, 1), (4, 2), (3, 3):
            optimizer.set_backward_passes_per_step(passes)
            optimizer.zero_grad()
            for x, _ in scripts.batches(hvd, made):
                model(x).mean().backward(retain_graph=keeps_graph)
            optimizer.synchronize()
            for parameter in model.parameters():
                parameter.grad.clamp_(-1, 1)
            with optimizer.skip_synchronize():
                optimizer.step()
            sent.append(driver.running._collectives.bytes_reduced)
        return (torch.tensor(sent).diff() / scripts.weights(model).nbytes).round().tolist()

    # In the first step, passes that keep their graph might be PCGrad's.
    assert ranks.run(script)[0][0] == [1 + keeps_graph, 1, 1, 1, 1]


def test_a_model_that_the_script_lets_go_of_is_freed(ranks):
    def folds(hvd):
        seen = []
        for _ in range(3):
            model = scripts.network(hvd)
            scripts.train(hvd, model, scripts.distributed(hvd, scripts.sgd(model), model))
            seen.append(weakref.ref(model[0].weight))
        return [each() is not None for each in seen]

    assert ranks.run(folds)[0] == ([False, False, True],) * 3


def test_the_collectives_are_horovods_own():
    import horovod.torch

    import harness.horovod as hvd

    names = "allreduce allreduce_async allgather_object broadcast_parameters SyncBatchNorm Adasum"
    for name in names.split():
        assert inspect.unwrap(getattr(hvd, name)) is getattr(horovod.torch, name)
    assert not hasattr(hvd, "all_reduce")
