"""What must hold for any file: it loads or gets a plain error, and a Config survives storage."""

import copy
import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.config import Config, ConfigError, dump_yaml, load
from harness.config.document import Unreadable, parse

FULL = """\
entrypoint: trial:Mine
hyperparameters:
  global_batch_size: 8
  lr: {type: log, base: 10, minval: -3, maxval: -1}
  model: {kind: {type: const, val: {type: mlp}}}
  recipe: {type: categorical, vals: [torch.SGD, fastai.Adam]}
optimizers:
  main: &main
    recipe: ${hyperparameters.recipe}
    args: {lr: "${hyperparameters.lr}"}
    groups: [{match: head, ndim: 2}]
    schedule: {name: one_cycle, warmup: 5, moms: [0.9, 0.8, 0.9]}
    wrappers: [sam, {ema: {decay: 0.9}}]
    clip: {norm: 1}
  other: {<<: *main, aggregation_frequency: 2}
optimizations: {aggregation_frequency: {0: 1, 5: 4}}
min_checkpoint_period: {minutes: 0.5}
checkpoint_storage: s3://bucket
callbacks: {log: {callback: mlflow}}
searcher: {name: random, max_trials: 2, max_length: {epochs: 1}, early_stopping: {patience: 2}}
"""
RAW = parse(FULL).value
PATHS = sorted((path for path in parse(FULL).lines if path), key=str)

awkward = st.sampled_from(
    [
        *["1e-4", "010", "yes", "null", "", "<<", "type", "a: b", "a:1", "\t#", "\xa01", "- x"],
        *["${hyperparameters.lr}", "${hyperparameters.model}", "$${x}", "${", "${HOME}"],
    ]
)
texts = awkward | st.text(max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "experiment.yaml"


def assert_survives_storage(config, file):
    file.write_text(dump_yaml(config), "utf-8")
    assert load(file).config == config
    assert Config.model_validate(json.loads(json.dumps(config.model_dump(mode="json")))) == config


def test_a_full_config_survives_storage(file):
    assert_survives_storage(load(RAW).config, file)


@settings(max_examples=50)
@given(st.dictionaries(texts, values, max_size=3), texts)
def test_any_values_survive_storage(file, mapping, text):
    searcher = {"max_length": {"epochs": 1}}
    config = Config(data=mapping, hyperparameters=mapping, description=text, searcher=searcher)
    assert_survives_storage(config, file)


@given(st.sampled_from(PATHS), values)
def test_any_value_at_any_key_loads_or_gets_a_message_without_jargon(path, value):
    raw = container = copy.deepcopy(RAW)
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    try:
        load(raw)
    except ConfigError as error:
        jargon = r"Input should|Value error|valid \w+|instance of|function-|constrained|\[key\]"
        assert not re.search(jargon, str(error))
        assert all(line.startswith("experiment: ") for line in str(error).splitlines())


@given(
    st.integers(0, len(FULL)),
    st.integers(0, 9),
    st.text(" \t\n:-#&*!|>'\"%{}[],?$\x85a1", max_size=3),
)
def test_any_slip_of_the_keyboard_loads_or_gets_a_line(file, start, cut, typed):
    file.write_text(FULL[:start] + typed + FULL[start + cut :], "utf-8")
    try:
        load(file)
    except ConfigError as error:
        for line in str(error).splitlines():
            assert re.match(rf"{re.escape(str(file))}:\d+: ", line)


@given(st.sampled_from(PATHS), texts, texts)
def test_any_flag_applies_or_is_a_config_error(path, key, text):
    with suppress(ConfigError):
        assert load(RAW, [f"{'.'.join(map(str, path))}.{key}={text}"]).config


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_a_number_reads_as_python_prints_it(number):
    assert repr(parse(repr(number)).value) == repr(number)


@given(st.text())
def test_any_text_parses_or_is_refused_at_a_line(text):
    try:
        parse(text)
    except Unreadable as error:
        assert error.line >= 1
