"""Every YAML block in the manual is a valid experiment, or a valid part of one."""

import pytest

import optimizer_registry
from harness.config import ConfigError, load
from harness.config.document import parse
from tests.docs.pages import blocks


def validate(text):
    document = parse(text)
    assert document.faults == []
    searcher = {"max_length": {"epochs": 1}} | document.value.get("searcher", {})
    experiment = load(document.value | {"searcher": searcher})
    for values in experiment.points_to_check():
        for spec in experiment.resolve(values).optimizers.values():
            optimizer_registry.check(spec)


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_a_block_is_valid(block):
    validate(block.text)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("resources: {slots: 2}", ConfigError),
        ("optimizers: {main: {recipe: torch.SGD, args: {wd: 1}}}", optimizer_registry.RecipeError),
    ],
)
def test_an_unknown_key_or_argument_is_noticed(text, error):
    with pytest.raises(error):
        validate(text)
