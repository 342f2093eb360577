"""`${env.NAME}` is read once, as if its value had been typed there."""

import os
from pathlib import Path

import pytest

from harness.api.projects import open_project
from harness.config import dump_yaml, load


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    values = {"RATE": "1e-3", "N": "2", "VERSION": "1.10", "EMPTY": "", "HF_TOKEN": "hunter2"}
    values |= {"ODD": "a: [${env.N}, ${hyperparameters.x}] #", "DB": "mysql://me:hunter2@db/x"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${env.RATE}", 1e-3),
        ("[${env.N}, {a: ${env.UNSET:-true}}]", [2, {"a": True}]),
        ("'${env.VERSION}'", "1.10"),
        ("v${env.VERSION}/${env.N}", "v1.10/2"),
        ("${env.N:-5}", 2),
        ("${env.EMPTY:-s3://a/b}/c", "s3://a/b/c"),
        ("${env.UNSET:-}", None),
        ("${env.ODD}", "a: [${env.N}, ${hyperparameters.x}] #"),
        ("$${env.N} $N ${N}", "${env.N} $N ${N}"),
    ],
)
def test_a_value_is_read_and_stored(read, monkeypatch, text, value):
    config = read(f"data:\n  x: {text}").config
    assert repr(config.data["x"]) == repr(value)
    monkeypatch.setenv("N", "3")
    assert read(dump_yaml(config)).config == config


def test_it_works_in_ranges_flags_and_mappings(read):
    text = "hyperparameters: {n: {type: int, minval: 0, maxval: ${env.N}}}\nname: ${env.UNSET}"
    experiment = read(text, "name='${env.N}'", "resources.slots_per_trial=${env.N}")
    assert experiment.space["n",].maxval == 2
    assert (experiment.config.name, experiment.config.resources.slots_per_trial) == ("2", 2)
    config = load({"searcher": {"max_length": {"epochs": "${env.N}"}}}).config
    assert config.searcher.max_length.epochs == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_restarts: ${env.UNSET}", "UNSET is not set; export it, or give a default"),
        ("checkpoint_storage: ${env.EMPTY}/runs", "EMPTY is empty"),
        ("name: ${env.rate}", "did you mean 'RATE'?"),
        ("name: ${env.N", "expected ${env.NAME} or ${env.NAME:-default}"),
        ("name: ${env.N,3}", "expected ${env.NAME} or ${env.NAME:-default}"),
        ("name: ${env.N}", "put it in quotes (with the environment variable N)"),
        ("max_restarts: '${env.N}'", "remove the quotes"),
        ("name: ${RATE}", "write ${env.RATE}"),
        ("name: ${oc.env:RATE}", "write ${env.RATE}"),
        ("data: {token: ${env.HF_TOKEN}}", "read os.environ['HF_TOKEN']"),
        ("data: {login: ${env.PGPASSWORD}}", "PGPASSWORD looks like a secret"),
        ("name: ${ env.RATE }", "write ${env.RATE}"),
        ("data: {database: ${env.DB}}", "DB looks like a secret"),
    ],
)
def test_a_mistake_is_one_fault_at_its_line(faults, text, message):
    [fault] = faults(f"labels: []\n{text}")
    assert fault.startswith("experiment.yaml:2: ")
    assert message in fault
    assert "hunter2" not in fault


def test_variables_cannot_multiply_a_file(faults, monkeypatch):
    monkeypatch.setitem(os.environ, "LONG", "x" * 100_000)
    assert "more than 1 MB" in faults(f"name: {'${env.LONG}' * 50_000}")[0]


def test_a_determined_project_keeps_its_own_text(tmp_path):
    Path(tmp_path, "model_def.py").write_text("import determined")
    data = {"a": "${env.name}", "b": "${env.N}"}
    source = {"entrypoint": "model_def:Mine", "data": data, "max_restarts": "${env.N}"}
    project = open_project(source | {"searcher": {"max_length": {"epochs": 1}}}, project=tmp_path)
    assert (project.experiment.config.data, project.experiment.config.max_restarts) == (data, 2)
    assert project.translation.notices == [
        "As in Determined, ${env.NAME} stays as written in data."
    ]
