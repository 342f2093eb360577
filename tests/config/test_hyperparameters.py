"""Ranges, and the references that carry their values into the rest of the file."""
# ruff: noqa: E501 (the tables read best with a case on each line)

import pytest

from harness.config import Categorical, DoubleRange, IntRange, LogRange

SEARCH = """
    hyperparameters:
      lr: {type: log, base: 10, minval: -4, maxval: -1}
      optimizer:
        type: categorical
        vals:
          - recipe: torch.SGD
            args: {lr: ${hyperparameters.lr}}
          - recipe: fastai.Adam
            args:
              wd: 0.1
    optimizers:
      main: ${hyperparameters.optimizer}
"""


def test_every_type_is_read_at_any_depth(read):
    experiment = read("""
        hyperparameters:
          sizes: [1, 2]
          lr: {type: log, base: 10, minval: -4, maxval: -1, count: 4}
          model:
            layers: {type: int, minval: 2, maxval: 6}
            head: {dropout: {type: double, minval: 0, maxval: 0.5}}
            act: {type: categorical, vals: [relu, gelu]}
            norm: {type: const, val: {type: layer}}
            bias: {type: const, val: null}
    """)
    assert experiment.space == {
        ("lr",): LogRange(base=10, minval=-4, maxval=-1, count=4),
        ("model", "layers"): IntRange(minval=2, maxval=6),
        ("model", "head", "dropout"): DoubleRange(minval=0, maxval=0.5),
        ("model", "act"): Categorical(vals=["relu", "gelu"]),
    }
    assert experiment.resolve({("model", "layers"): 5}).hyperparameters == {
        "sizes": [1, 2],
        "lr": 1e-4,
        "model": {
            "layers": 5,
            "head": {"dropout": 0.0},
            "act": "relu",
            "norm": {"type": "layer"},
            "bias": None,
        },
    }


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("{type: float, minval: 0, maxval: 1}", "type: 'float' is not a type of hyperparameter; did you mean 'double'?"),
        ("{type: resnet}", "write {type: const"),
        ("{type: int, minval: 3, maxval: 3}", "maxval: must be greater than minval, 3"),
        ("{type: int, minval: 0.5, maxval: 3}", "minval: expected a whole number, not 0.5"),
        ("{type: log, minval: -3, maxval: -1}", "base: required"),
        ("{type: log, base: 10, minval: 1e-5, maxval: 0.1}", "write minval: -5 and maxval: -1"),
        ("{type: log, base: 10, minval: 16, maxval: 512}", "overflows"),
        ("{type: categorical, vals: []}", "vals: must not be empty"),
        ("{type: categorical, values: [1]}", "values: unknown key; did you mean 'vals'?"),
        ("{type: categorical, vals: [{type: int, minval: 1, maxval: 2}]}", "vals.0: a range is not searched here"),
        ("{type: const}", "val: required"),
        ("{type: int, minval: 0, maxval: ${hyperparameters.x}}", "cannot depend on the range"),
    ],
)  # fmt: skip
def test_a_bad_range_is_told_once_though_it_is_used(faults, declaration, message):
    text = f"hyperparameters:\n  x: {declaration}\n"
    [fault] = faults(text + "data:\n  a: ${hyperparameters.x}\n  b: run-${hyperparameters.x}")
    assert fault.startswith("experiment.yaml:2: hyperparameters.x.")
    assert message in fault


def test_a_whole_reference_keeps_its_type_and_one_in_text_becomes_text(read):
    config = read("""
        hyperparameters:
          lr: 1e-3
          adam: {betas: [0.9, 0.99], fused: true}
          same: ${hyperparameters.adam}
          a.b: 7
        data:
          whole: [${hyperparameters.lr}, "${hyperparameters.same}", ${hyperparameters.a.b}]
          inner: ${hyperparameters.same.betas.1}
          text: lr=${hyperparameters.lr},${hyperparameters.adam.fused}
          literal: $${hyperparameters.lr} in ${HOME}
    """).config
    assert config.data == {
        "whole": [1e-3, {"betas": [0.9, 0.99], "fused": True}, 7],
        "inner": 0.99,
        "text": "lr=0.001,true",
        "literal": "${hyperparameters.lr} in ${HOME}",
    }


def test_a_bound_may_be_a_constant_s_value(read):
    text = "hyperparameters: {top: 9, n: {type: int, minval: 1, maxval: ${hyperparameters.top}}}"
    assert read(text).space[("n",)].maxval == 9


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${hyperparameters.widht}", "there is no 'widht' in hyperparameters; did you mean 'width'?"),
        ("${hyperparameters.width.x}", "there is no 'x' in hyperparameters.width"),
        ("${width}", "'${width}' names no hyperparameter; did you mean '${hyperparameters.width}'?"),
        ("${HOME}", "'${HOME}' names no hyperparameter; write ${env.HOME}, or $${ for the text itself"),
        ("${hyperparameters.width", "this ${ is never closed; for the text itself, write $${"),
        ("a-${hyperparameters.sizes}", "hyperparameters.sizes is a list, which cannot be part of a text"),
    ],
)  # fmt: skip
def test_a_bad_reference_is_told_once(faults, value, message):
    text = f"hyperparameters: {{width: 1, sizes: [1]}}\nmax_restarts: {value}"
    assert faults(text) == [f"experiment.yaml:2: max_restarts: {message}"]


def test_a_cycle_is_told_once_with_its_members(faults):
    text = """
        name: ${hyperparameters.b}
        hyperparameters:
          a: ${hyperparameters.b}
          b: x${hyperparameters.a}
    """
    assert faults(text) == [
        "experiment.yaml:3: hyperparameters.a: refers to itself: "
        "hyperparameters.a -> hyperparameters.b -> hyperparameters.a"
    ]


@pytest.mark.parametrize("form", ["[?, ?]", "'??'", "?"])
def test_references_cannot_expand_without_limit(faults, form):
    links = 200 if form == "?" else 22
    lines = [
        f"  a{i}: " + form.replace("?", f"${{hyperparameters.a{i + 1}}}") for i in range(links)
    ]
    [fault] = faults("\n".join(["hyperparameters:", *lines, f"  a{links}: {'x' * 5000}"]))
    assert "more than" in fault


def test_a_whole_optimizer_can_be_a_choice(read):
    experiment = read(SEARCH)
    sgd = experiment.resolve({("lr",): 0.05}).optimizers["main"]
    adam = experiment.resolve({("optimizer",): experiment.space[("optimizer",)].vals[1]})
    assert (sgd.recipe, sgd.args) == ("torch.SGD", {"lr": 0.05})
    assert adam.optimizers["main"].recipe == "fastai.Adam"


def test_a_fault_in_a_later_choice_is_found_at_load_on_its_own_line(faults):
    assert faults(SEARCH.replace("args:\n", "arg:\n")) == [
        "experiment.yaml:9: optimizers.main.arg: unknown key; did you mean 'args'? "
        "(written at hyperparameters.optimizer.vals.1.arg)"
    ]


def test_a_bad_value_names_where_it_is_used_and_where_it_came_from(faults):
    text = """
        hyperparameters:
          restarts:
            type: categorical
            vals:
              - 1
              - many
        max_restarts: ${hyperparameters.restarts}
    """
    assert faults(text) == [
        "experiment.yaml:7: max_restarts: expected a whole number, not 'many' "
        "(its value is hyperparameters.restarts.vals.1, from experiment.yaml:6)"
    ]


def test_the_far_end_of_a_range_is_checked(faults):
    text = """
        hyperparameters: {decay: {type: double, minval: 0.5, maxval: 2}}
        optimizers: {a: {recipe: torch.SGD, layer_decay: ${hyperparameters.decay}}}
    """
    assert "layer_decay: must be at most 1, not 2.0" in faults(text)[0]


@pytest.mark.parametrize("padding", [0, 100])
def test_every_choice_is_checked_however_many_combinations_there_are(faults, padding):
    text = f"""
        hyperparameters:
          other: {{type: categorical, vals: {list(range(padding + 1))}}}
          global_batch_size: {{type: categorical, vals: [8, 16, 0]}}
    """
    assert faults(text) == [
        "experiment.yaml:3: hyperparameters.global_batch_size: must be at least 1, not 0"
    ]
