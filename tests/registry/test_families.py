import pytest
import schedulefree
import torch
from fastai import optimizer as fastai

import registry
from tests.registry import shapes
from tests.registry.problem import assert_same_weights, make_model, run, started, train


def halves(model):
    return [list(part.parameters()) for part in model.children()]


def adam(model):
    return torch.optim.Adam([{"params": half} for half in halves(model)], lr=0.1)


MAKERS = {
    "torch": adam,
    "fastai": lambda model: fastai.Adam(halves(model), lr=0.1),
    "ranger": lambda model: fastai.ranger(halves(model), lr=0.1),
    "OptimWrapper": lambda model: fastai.OptimWrapper(opt=adam(model)),
    "fastai 1": lambda model: shapes.caching_adam(model, lr=0.1, wd=0.5),
    "holder": lambda model: shapes.Projector(adam(model)),
    "holder of fastai": lambda model: shapes.Projector(fastai.Adam(halves(model), lr=0.1)),
    "SAM": lambda model: shapes.TwoStepSam(model.parameters(), torch.optim.Adam, lr=0.1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_writes_to_param_groups_reach_the_optimizer_even_after_loading(name):
    model = make_model()
    optimizer = MAKERS[name](model)
    family = registry.family_of(optimizer)
    assert set(family.parameters()) == set(model.parameters())
    assert family.needs_closure == (name == "SAM")
    family.load_state_dict(family.state_dict())
    for group in family.param_groups:
        group.setdefault("initial_lr", group["lr"])
        group["lr"] = 0.0
    train(model, optimizer, 2, closure=family.needs_closure)
    assert_same_weights(model, make_model(), tolerance=0)
    assert {group["initial_lr"] for group in registry.family_of(optimizer).param_groups} == {0.1}


@pytest.mark.parametrize("name", MAKERS)
def test_either_librarys_names_work(name):
    family = registry.family_of(MAKERS[name](make_model()))
    family.set_hyper("mom", 0.5)
    family.set_hyper("weight_decay", 0.25)
    assert set(family.get_hyper("momentum")) == {0.5}
    assert set(family.get_hyper("wd")) == {0.25}
    assert family.defaults.keys() & {"momentum", "betas"}
    with pytest.raises(registry.RecipeError, match="has no 'epss'; did you mean 'eps'"):
        family.set_hyper("epss", 1)


def test_fastai_1s_cached_values_follow_each_pair_of_groups():
    optimizer = shapes.caching_adam(make_model(), lr=0.1, wd=0.5)
    family = registry.family_of(optimizer)
    family.set_hyper("lr", [0.2, 0.2, 0.3, 0.3])
    family.set_hyper("wd", [0.1, 0.1, 0.4, 0.4])
    assert (optimizer._lr, optimizer._wd) == ([0.2, 0.3], [0.1, 0.4])
    assert [group["weight_decay"] for group in optimizer.opt.param_groups] == [0] * 4


def test_a_scheduler_among_the_attributes_is_not_taken_for_an_optimizer():
    holder = shapes.Projector(adam(make_model()))
    holder.scheduler = torch.optim.lr_scheduler.StepLR(holder._optim, 1)
    assert len(registry.family_of(holder).param_groups) == 2


def test_parameters_are_live_and_a_tensor_rate_is_filled_in_place():
    model, rate = make_model(), torch.tensor(0.5)
    optimizer = torch.optim.SGD(model.body.parameters(), lr=rate)
    family = registry.family_of(optimizer)
    optimizer.add_param_group({"params": model.head.parameters()})
    family.set_hyper("lr", 0.25)
    assert len(family.parameters()) == 8
    assert rate.item() == 0.25


def test_schedule_free_switches_reach_through_holders():
    ours, theirs = make_model(), make_model()
    holder = shapes.Projector(schedulefree.SGDScheduleFree(ours.parameters(), lr=0.1))
    family, bare = (
        registry.family_of(holder),
        schedulefree.SGDScheduleFree(theirs.parameters(), 0.1),
    )
    for model, optimizer, switch in ((ours, holder, family), (theirs, bare, bare)):
        switch.train()
        train(model, optimizer, 4)
        switch.eval()
    assert_same_weights(ours, theirs, tolerance=0)


@pytest.mark.parametrize(
    ("saved", "loading"),
    [("torch", "fastai"), ("fastai", "torch"), ("torch", "ranger"), ("torch", "holder")],
)
def test_another_optimizers_state_is_refused(saved, loading):
    state = registry.family_of(MAKERS[saved](make_model())).state_dict()
    with pytest.raises(registry.RecipeError, match="does not fit this optimizer"):
        registry.family_of(MAKERS[loading](make_model())).load_state_dict(state)


def test_an_unknown_shape_is_refused_with_the_way_to_add_it():
    with pytest.raises(registry.RecipeError, match=r"register_family\(SignDescent\)"):
        registry.family_of(shapes.SignDescent(make_model().parameters()))


class Described(shapes.SignDescent):
    pass


@registry.register_family(Described)
class SignFamily(registry.Family):
    def parameter_lists(self):
        return [self.optimizer.weights]

    def read_hypers(self, group):
        return {"lr": self.optimizer.rate}

    def write_hyper(self, group, name, value):
        self.optimizer.rate = value

    def state_dict(self):
        return {"trails": self.optimizer.trails}

    def load_state_dict(self, state):
        for trail, saved in zip(self.optimizer.trails, state["trails"], strict=True):
            trail.copy_(saved)


def test_a_users_family_gets_schedules_and_wrappers():
    ours, theirs = make_model(), make_model()
    spec = {"recipe": f"{__name__}:Described", "schedule": "linear", "wrappers": ["ema"]}
    run(ours, started(spec, ours, total_steps=5), 5)
    bare = shapes.SignDescent(theirs.parameters())
    for step in range(5):
        bare.rate = 0.01 * (1 - step / 5)
        train(theirs, bare, [step])
    assert_same_weights(ours, theirs)


class OwnAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize("kind", [OwnAdam, torch.optim.NAdam])
def test_loading_leaves_each_tensor_where_the_optimizer_keeps_it(kind, device="cpu"):
    weight = torch.ones(3, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = kind([weight])
    optimizer.step()

    def places():
        return {key: (each.device, each.dtype) for key, each in optimizer.state[weight].items()}

    before, family = places(), registry.family_of(optimizer)
    family.load_state_dict(family.state_dict())
    assert places() == before


def test_a_holder_without_groups_keeps_its_own_state_for_each_parameter():
    class Counting(shapes.Projector):
        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    model, other = make_model(), make_model()
    first, second = Counting(adam(model)), Counting(adam(other))
    first.seen = {model.head.bias: 3}
    state = registry.family_of(first).state_dict()
    assert state["own"] == {"seen": {"parameter #7": 3}}
    registry.family_of(second).load_state_dict(state)
    assert second.seen[other.head.bias] == 3
