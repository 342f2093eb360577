import json
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import validate

from harness.cli import main
from harness.config.document import parse


@pytest.fixture
def harness(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def harness(*arguments):
        monkeypatch.setattr(sys, "argv", ["harness", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return harness


@pytest.fixture
def check(harness):
    harness("init", "project")
    return lambda *flags: harness(
        "check", "project/experiment.yaml", *(word for flag in flags for word in ("--set", flag))
    )


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [
        (["--help"], 0, "check"),
        (["check", "bad.yaml"], 2, "bad.yaml:2: nmae: unknown key; did you mean 'name'?"),
        (["run", "bad.yaml"], 2, "bad.yaml:2: nmae: unknown key; did you mean 'name'?"),
    ],
)
def test_help_and_a_bad_key_need_no_torch(tmp_path, arguments, status, output):
    (tmp_path / "bad.yaml").write_text("searcher: {max_length: {epochs: 1}}\nnmae: a")
    command = [sys.executable, "-X", "importtime", "-m", "harness", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported, "torch" in imported) == (status, True, False)
    assert "harness.launch.ranks" not in imported
    assert output in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_the_new_project_fits_the_schema_written_beside_it(harness):
    assert harness("init", "a/b")[0] == 0
    text = Path("a/b/experiment.yaml").read_text()
    schema = json.loads(Path("a/b", text.splitlines()[0].partition("$schema=")[2]).read_text())
    assert schema == json.loads(harness("schema")[1])
    validate(parse(text).value, schema)


def test_init_overwrites_nothing_and_then_writes_nothing(harness):
    Path("experiment.yaml").write_text("mine")
    assert harness("init", ".") == (2, ". already has experiment.yaml; name another folder.\n")
    assert harness("init", "experiment.yaml") == (2, "experiment.yaml is a file; name a folder.\n")
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"experiment.yaml": "mine"}


def test_check_prints_the_plan_and_trains_nothing(check):
    status, output = check("hyperparameters.width=10", "optimizers.main.groups=[{ndim: 1}]")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0
    assert "length 10 epochs = 500 batches (50 per epoch)" in lines
    assert "optimizer main: 250 steps of 2 batches (64 samples)" in lines
    vectors, matrices = 10 + 10 + 3, 2 * 10 + 10 * 10 + 10 * 3
    for size in (vectors, matrices):
        assert any(f"torch.AdamW 3 {size} lr=0.02" in line for line in lines)
    assert not list(Path().rglob("runs"))


def test_the_harness_gives_no_warning_of_the_keys_that_it_carries_out(check, recwarn):
    status, output = check("optimizers.main.clip={norm: 1}", "optimizers.main.combine=sum")
    assert status == 0
    assert "ignores" not in output + "".join(str(each.message) for each in recwarn)


def test_the_plan_follows_a_search_and_a_changing_frequency(check):
    _, output = check(
        "hyperparameters.lr={type: log, base: 10, minval: -3, maxval: -1}",
        "searcher={name: random, max_trials: 4, max_length: {epochs: 2}}",
        "optimizations.aggregation_frequency={0: 1, 1: 5}",
    )
    assert "random, 4 trials" in output
    assert "lr: 0.001 to 0.1 on a log scale; this plan is for 0.001" in output
    assert "60 steps of 1 batch (32 samples) from epoch 0, 5 batches (160 samples) from" in output


def test_a_fault_that_only_the_model_shows_is_still_placed(check):
    status, output = check("optimizers.main.groups=[{match: haed}]")
    assert status == 2
    assert output.startswith("--set 'optimizers.main.groups=[{match: haed}]': optimizers.main.")


def test_a_trial_that_cannot_be_built_shows_its_own_traceback(check):
    status, output = check("hyperparameters.width=wide")
    assert status == 1
    assert "trial.py" in output.splitlines()[2]
