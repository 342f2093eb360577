"""`extends` gives what one file with all the keys would, and errors name the file that has them."""

import os
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from harness.api.projects import open_project
from harness.config import ConfigError, dump_yaml, load
from harness.config.schema import json_schema

BASE = """\
name: café
labels: [a, b]
hyperparameters:
  dropout: 0.1
  lr: {type: log, base: 10, minval: -3, maxval: -1, count: 3}
  model: {width: 8, depth: 2}
optimizers:
  main:
    recipe: torch.AdamW
    args: {lr: ${hyperparameters.lr}, betas: [0.9, 0.99]}
    schedule: {name: cosine, warmup: {epochs: 1}}
    clip: {norm: 1}
optimizations: {aggregation_frequency: {0: 1, 5: 4}}
checkpoint_storage: saved
min_validation_period: {epochs: 1}
searcher: {metric: accuracy, max_length: {epochs: 3}}
"""


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("base.yaml", BASE)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(dedent(text), "utf-8")
    return name


def child(text, *overrides):
    return load(write("child.yaml", f"extends: base.yaml\n{dedent(text)}"), overrides)


def refusal(source, *overrides):
    with pytest.raises(ConfigError) as caught:
        load(source, overrides)
    return str(caught.value).splitlines()


@pytest.mark.parametrize(
    ("change", "old", "new"),
    [
        ("", "", ""),
        ("labels: [c]", "[a, b]", "[c]"),
        ("hyperparameters: {model: {depth: 5}}", "depth: 2", "depth: 5"),
        ("hyperparameters: {dropout: null}", "dropout: 0.1", "dropout: null"),
        ("hyperparameters: {lr: {minval: -5}}", "minval: -3", "minval: -5"),
        (
            "hyperparameters: {lr: {type: categorical, vals: [1]}}",
            "type: log, base: 10, minval: -3, maxval: -1, count: 3",
            "type: categorical, vals: [1]",
        ),
        ("hyperparameters: {model: {type: const, val: 1}}", "{width: 8, depth: 2}", "1"),
        ("searcher: {max_length: {batches: 7}}", "{epochs: 3}", "{batches: 7}"),
        ("optimizers: {main: {schedule: {warmup: {steps: 2}}}}", "{epochs: 1}}", "{steps: 2}}"),
        ("optimizers: {main: {clip: {value: 2}}}", "norm: 1", "value: 2"),
        ("optimizers: {main: {args: {betas: null}}}", ", betas: [0.9, 0.99]", ""),
        ("optimizations: {aggregation_frequency: {0: 2}}", "0: 1, 5: 4", "0: 2"),
        ("min_validation_period: null", "min_validation_period: {epochs: 1}", ""),
        ("checkpoint_storage: {save_trial_best: 3}", "saved", "{url: saved, save_trial_best: 3}"),
    ],
)
def test_a_change_means_what_editing_the_base_would(change, old, new):
    merged, edited = child(change), load(write("edited.yaml", BASE.replace(old, new)))
    assert (merged.config, merged.space) == (edited.config, edited.space)


def test_flags_win_and_the_bases_references_see_the_final_value():
    config = child("hyperparameters: {lr: 0.5}", "hyperparameters.lr=0.25").config
    assert config.optimizers["main"].args["lr"] == 0.25


def test_a_shared_base_does_not_undo_an_earlier_files_changes():
    write("parts/a.yaml", "extends: ../base.yaml\nname: a\ndescription: a")
    write("parts/b.yaml", "extends: ../base.yaml\ndescription: b")
    config = load(write("x/both.yaml", "extends: [../parts/a.yaml, ../parts/b.yaml]")).config
    assert (config.name, config.description, config.labels) == ("a", "b", ["a", "b"])


def test_a_mapping_extends_from_its_project_and_a_name_may_have_a_variable(monkeypatch):
    monkeypatch.setenv("SIZE", "big")
    write("project/big.yaml", "extends: ../base.yaml\nname: big")
    assert load({"extends": "${env.SIZE}.yaml"}, project=Path("project")).config.name == "big"
    assert refusal({"extends": "base.yaml", "searcher": {"metric": 1}})[0].startswith("experiment:")


def test_the_stored_file_needs_no_base():
    config = child("name: mine").config
    os.remove("base.yaml")
    assert load(write("config.yaml", dump_yaml(config))).config == config


def test_the_project_is_the_files_folder_unless_only_the_base_has_the_code(tmp_path):
    write("base.yaml", f"{BASE}entrypoint: my_model:Mine")
    file = write("configs/big.yaml", "extends: ../base.yaml")
    write("my_model.py", "")
    assert open_project(file).experiment.project == tmp_path
    write("configs/my_model.py", "")
    assert open_project(file).experiment.project == tmp_path / "configs"


def test_each_fault_names_the_file_and_line_that_has_it():
    write("base.yaml", BASE.replace("{norm: 1}", "{norm: -1}") + "labels: []\nmax_restarts: x")
    write("sub/child.yaml", "extends: ../base.yaml\nmax_restarts: 1\nsearcher:\n  metric: 3")
    places = [line.split(": ")[:2] for line in refusal("sub/child.yaml", "name=5")]
    assert places == [
        ["base.yaml:12", "optimizers.main.clip.norm"],
        ["base.yaml:17", "labels"],
        ["--set name=5", "name"],
        ["sub/child.yaml:4", "searcher.metric"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: bse.yaml", "child.yaml:1: extends: there is no bse.yaml; did you mean 'base"),
        ("extends:\n- base.yaml\n- no/x.yaml", "child.yaml:3: extends: there is no no/x.yaml"),
        ("extends: .", "child.yaml:1: extends: . is not a file"),
        ("extends: ..\\base.yaml", "separate folders with /"),
        ("extends: a.yaml, b.yaml", "write [a.yaml, b.yaml]"),
        ("extends: {file: a}", "expected the path of a file"),
        ('extends: "a\\0"', "expected the path of a file"),
        ("extends: s3://bucket/a.yaml", "expected the path of a file"),
        ("extends: ${env.UNSET_BASE}", "child.yaml:1: extends: the environment variable"),
        ("extends: ./child.yaml", "child.yaml -> child.yaml"),
        ("extends: broken.yaml", "broken.yaml:2: "),
        ("extends: sub/a.yaml", "sub/a.yaml:2: extends: the files extend each other: child.yaml"),
        ("extends: link.yaml", "child.yaml -> link.yaml"),
        (f"extend: base.yaml\n{BASE}", "did you mean 'extends'?"),
        ("extends: base.yaml\noptimizations:\n  # compile: true", "base.yaml:13 fills it"),
        ("extends: base.yaml\nhyperparameters: {droput: 1}", "'dropout', from base.yaml:4?"),
    ],
)
def test_a_mistake_is_refused_with_its_place(text, message):
    write("broken.yaml", "name: a\n\tlabels: []")
    write("sub/a.yaml", "name: a\nextends: ../child.yaml")
    os.symlink("child.yaml", "link.yaml")
    [fault] = refusal(write("child.yaml", text))
    assert message in fault


def test_two_close_names_may_be_written_together():
    config = child("hyperparameters: {dropout: 0.1, dropouts: 2}").config
    assert config.hyperparameters["dropouts"] == 2


def test_a_flag_cannot_name_a_base():
    assert "write `extends` in the file" in refusal("base.yaml", "extends=other.yaml")[0]


def test_the_limits_are_twenty_files_and_a_megabyte():
    for number in range(21):
        write(f"{number + 1}.yaml", f"extends: {number or 'base'}.yaml")
    assert load("20.yaml").config.name == "café"
    assert "at most 20 base files" in refusal("21.yaml")[0]
    for name in "ab":
        write(f"{name}.yaml", f"name: a\n#{'x' * 600_000}")
    assert "over 1 MB" in refusal(write("c.yaml", "extends: [a.yaml, b.yaml]"))[0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_way_a_base_was_saved_does_not_matter(encoding, newline):
    clean = child("").config
    Path("base.yaml").write_bytes(BASE.replace("\n", newline).encode(encoding))
    assert child("").config == clean


def test_the_schema_lets_a_base_give_what_is_required():
    validator = Draft202012Validator(json_schema())
    partial = {"searcher": {"metric": "f1"}, "optimizers": {"main": {"args": {"lr": 1}}}}
    assert validator.is_valid(partial | {"extends": "base.yaml"})
    assert not validator.is_valid(partial)


names = st.sampled_from("abc")
trees = st.dictionaries(names, st.integers(0, 9) | st.dictionaries(names, st.integers(0, 9)))


@given(trees, trees)
def test_every_own_value_wins_and_every_other_is_inherited(below, above):
    write("data.yaml", f"extends: base.yaml\ndata: {below}")
    data = load({"extends": "data.yaml", "data": above}).config.data
    assert data.keys() == below.keys() | above.keys()
    for key, value in data.items():
        sides = [each[key] for each in (below, above) if key in each]
        are_mappings = all(isinstance(each, dict) for each in sides)
        assert value == (sides[0] | sides[-1] if are_mappings else sides[-1])
