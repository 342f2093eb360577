import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from harness.config.document import parse
from harness.config.schema import json_schema
from tests.config.test_properties import FULL, PATHS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json_schema())


def full_with(path, value):
    raw = container = parse(FULL).value
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    return raw


def test_the_schema_is_well_formed(validator):
    Draft202012Validator.check_schema(validator.schema)


def test_a_reference_may_stand_for_any_value(validator):
    for path in PATHS:
        if path != ("hyperparameters",) and path[-1] != "type":
            assert validator.is_valid(full_with(path, "${hyperparameters.x}")), path


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("resorces",), {}),
        (("searcher", "max_trials"), 0),
        (("searcher", "max_length"), None),
        (("searcher", "name"), "best"),
        (("optimizers", "main", "clip", "norm"), "big"),
        (("hyperparameters", "lr", "type"), "float"),
        (("hyperparameters", "model", "depth"), {"type": "int", "minval": 1}),
    ],
)
def test_the_schema_refuses_mistakes(validator, path, value):
    assert not validator.is_valid(full_with(path, value))


def test_the_manual_is_not_stale():
    script = runpy.run_path(str(ROOT / "docs" / "experiment_file.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), (
        "run `python docs/experiment_file.py`"
    )
