import copy

import pytest
import torch
from fastai import optimizer as fastai
from pytorch_optimizer import SAM
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import registry
from tests.registry.problem import assert_same_weights, backward, make_model, run, started, train
from tests.registry.shapes import TwoStepSam


def wrapped(model, *wrappers, recipe="torch.Adam"):
    return started({"recipe": recipe, "args": {"lr": 0.01}, "wrappers": list(wrappers)}, model)


def test_lookahead_is_fastais():
    ours, theirs = make_model(), make_model()
    run(ours, wrapped(ours, {"lookahead": {"k": 3, "alpha": 0.3}}, recipe="fastai.Adam"), 10)
    train(theirs, fastai.Lookahead(fastai.Adam(theirs.parameters(), 0.01), k=3, alpha=0.3), 10)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_is_pytorch_optimizers(adaptive):
    ours, theirs = make_model(), make_model()
    args = {"rho": 0.2, "adaptive": adaptive}
    run(ours, wrapped(ours, {"sam": args}, "ema"), 8)
    reference = SAM(theirs.parameters(), torch.optim.Adam, lr=0.01, **args)
    train(theirs, reference, 8, closure=True)
    assert_same_weights(ours, theirs, tolerance=1e-7)  # Its gradient norm is a float32.


def test_sam_is_the_two_step_recipe():
    ours, theirs = make_model(), make_model()
    run(ours, wrapped(ours, "sam"), 8)
    reference = TwoStepSam(theirs.parameters(), torch.optim.Adam, lr=0.01)
    assert_same_weights(ours, train(theirs, reference, 8, closure=True))


def test_sam_puts_the_weights_back_when_the_closure_fails():
    model = make_model()
    setup = wrapped(model, "sam")
    backward(model, 0)
    with pytest.raises(ZeroDivisionError):
        setup.optimizer.step(lambda: 1 / 0)
    assert_same_weights(model, make_model(), tolerance=0)


def test_ema_is_swapped_in_for_evaluation_and_never_disturbs_training():
    ours, theirs = make_model(), make_model()
    setup = wrapped(ours, {"ema": {"decay": 0.8}})
    reference = torch.optim.Adam(theirs.parameters(), lr=0.01)
    average = AveragedModel(theirs, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    average.update_parameters(theirs)
    for steps in (range(4), range(4, 8)):
        run(ours, setup, steps)
        train(theirs, reference, steps, after_step=lambda: average.update_parameters(theirs))
        before = copy.deepcopy(ours)
        setup.family.eval()
        setup.family.eval()
        assert_same_weights(ours, average.module)
        with pytest.raises(RuntimeError, match=r"call train\(\)"):
            setup.optimizer.step()
        setup.family.train()
        assert_same_weights(ours, before, tolerance=0)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(("warmup", "kept"), [(False, 0.999), (True, 2 / 11)])
def test_ema_of_16_bit_weights_does_not_round_its_steps_away(warmup, kept):
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    spec = {"recipe": "torch.SGD", "args": {"lr": 1}, "wrappers": [{"ema": {"warmup": warmup}}]}
    setup = registry.assemble(spec, [weight])
    weight.grad = torch.ones_like(weight)
    setup.optimizer.step()
    assert setup.family.state_dict()["kept"][0]["average"].item() == pytest.approx(kept)


def test_wrappers_are_stored_under_the_names_of_format_1():
    spec = {"recipe": "torch.SGD", "wrappers": ["lookahead", "sam", "ema"]}
    state = registry.assemble(spec, make_model()).family.state_dict()
    for name in ("Ema", "Sam", "Lookahead"):
        assert (state["wrapper"], set(state)) == (name, {"wrapper", "inner", "steps", "kept"})
        state = state["inner"]
