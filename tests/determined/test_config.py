"""Determined's keys and entrypoints, and which projects are taken for Determined's."""

import os

import pytest

from harness.api.projects import open_project
from harness.config import ConfigError, dump_yaml, load
from harness.determined.detection import is_determined
from harness.determined.entrypoint import parse
from harness.determined.keys import IGNORED
from tests.determined.cases import HERE, PROJECT

CONST = PROJECT / "const.yaml"
LAUNCH = "python3 -m determined.launch."


def read(*overrides, file=CONST):
    project = open_project(file, overrides)
    return project.experiment.config, getattr(project, "translation", None)


def test_every_cluster_key_is_listed_once_and_documented():
    keys = [f"{name}.{key}".lstrip(".") for name, within in IGNORED.items() for key in within]
    config, project = read(*(f"{key}=value" for key in keys))
    listed = project.notices[0].partition(": ")[2].rstrip(".").split(", ")
    assert sorted(listed) == sorted(keys)
    assert config == read()[0]
    manual = (HERE.parent.parent / "docs/from-determined.md").read_text()
    assert [key for key in keys if f"`{key.rpartition('.')[2]}`" not in manual] == []


def test_credentials_reach_nothing_that_is_stored(monkeypatch):
    monkeypatch.setenv("OUTSIDE", "hunter2")
    config, project = read(
        "checkpoint_storage={type: s3, bucket: b, secret_key: hunter2}",
        "environment.registry_auth.password=hunter2",
        "environment.environment_variables=[A=1, TOKEN=$OUTSIDE, B=2, 'B=${B}3$UNSET']",
    )
    assert "hunter2" not in dump_yaml(config) + repr(project)
    assert config.environment.environment_variables == ["A=1"]
    with project.surroundings():
        assert [os.environ[name] for name in ("A", "TOKEN", "B")] == ["1", "hunter2", "23"]
    assert "TOKEN" not in os.environ


def test_checkpoints_go_to_a_shared_folder_only_if_this_machine_has_it(tmp_path):
    storage = "checkpoint_storage={{type: shared_fs, host_path: {}, storage_path: det}}"
    (tmp_path / "det" / "a-uuid").mkdir(parents=True)
    config, project = read(storage.format(tmp_path), "searcher.source_checkpoint_uuid=a-uuid")
    assert config.checkpoint_storage.url == str(tmp_path / "det")
    assert project.origin.location == str(tmp_path / "det" / "a-uuid")
    config, project = read(storage.format(tmp_path / "absent"))
    assert config.checkpoint_storage.url is None
    assert "checkpoint_storage.host_path" in project.notices[0]


@pytest.mark.parametrize("path", ["../outside", "{}/outside"])
def test_storage_path_may_not_leave_host_path(tmp_path, path):
    (host := tmp_path / "host").mkdir()
    storage = f"checkpoint_storage={{type: shared_fs, host_path: {host}, storage_path: %s}}"
    with pytest.raises(ConfigError, match="outside is outside host_path") as refusal:
        read(storage % path.format(tmp_path))
    url = str(refusal.value).rpartition("url=")[2]
    config, _ = read(storage % path.format(tmp_path), f"checkpoint_storage.url={url}")
    assert config.checkpoint_storage.url == url
    assert read(storage % (host / "in"))[0].checkpoint_storage.url == str(host / "in")


def test_searchers_and_retention_are_mapped():
    config, _ = read(
        "searcher={name: async_halving, metric: m, num_rungs: 3, max_trials: 9, "
        "time_metric: epochs, max_time: 16, stop_once: true}",
        "checkpoint_storage={save_experiment_best: 3, save_trial_best: 0}",
    )
    searcher = config.searcher
    assert (searcher.name, searcher.bracket_rungs) == ("adaptive_asha", [3])
    assert searcher.max_length.epochs == 16
    assert config.checkpoint_storage.save_trial_best == 3


def test_a_projects_own_placeholders_stay_text():
    config, _ = read("hyperparameters.prompt=${name} at ${hyperparameters.learning_rate}")
    assert config.hyperparameters["prompt"] == "${name} at 0.05"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("searcher.name=custom", "custom searcher is not supported"),
        ("searcher.source_trial_id=3", "searcher.source_trial_id: only a Determined master"),
        ("searcher.source_checkpoint_uuid=nowhere", "there is no checkpoint at"),
        ("searcher.time_metric=steps", "batches or epochs, not 'steps'"),
        ("searcher.time_metric=epochs", "searcher.max_time: expected a number of epochs"),
        ("searcher.name=async_halving", "searcher.num_rungs: required"),
        ("searcher.max_length=null", "searcher.max_length"),
        ("resources=3", "resources"),
        ("resources.slots_per_trail=2", "slots_per_trial"),
        ("environment.environment_variables={tpu: []}", "expected cpu, cuda or rocm"),
        (f"entrypoint={LAUNCH}deepspeed --trial a:B", "determined.launch.deepspeed is not"),
        (f"entrypoint={LAUNCH}horovod", "expected a script"),
        ("entrypoint=python3 fetch.py && python3 train.py", "'&&' needs a shell"),
        ("entrypoint=bash run.sh", "cannot run 'bash'"),
        ("entrypoint=python3 absent.py", "absent.py does not exist"),
        ('entrypoint=python3 train.py "x', "no closing quotation"),
    ],
)
def test_what_would_change_results_is_refused_by_name(override, words):
    with pytest.raises(ConfigError) as refusal:
        read(override)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "entrypoint",
    [
        f"{LAUNCH}horovod --trial a.b:C",
        f"{LAUNCH}horovod --autohorovod --trial=a.b:C",
        f"{LAUNCH}horovod --fusion-threshold-mb 1 -- --autohorovod --trial a.b:C",
        f"{LAUNCH}torch_distributed -- python3 -m determined.exec.harness a.b:C",
        ["python", "-m", "determined.launch.torch_distributed", "--trial", "a.b:C"],
    ],
)
def test_a_launcher_of_a_trial_is_that_trial(entrypoint):
    assert parse(entrypoint).trial == "a.b:C"


def test_a_command_is_split_as_a_shell_would(monkeypatch):
    monkeypatch.setenv("DATA", "/d")
    command = parse(
        f"A=1 {LAUNCH}torch_distributed --max_restarts 2 -- \\\n"
        "python3 -u t.py $DATA/x '$DATA; y' -- z\n"
    )
    assert command.argv == ["t.py", "/d/x", "$DATA; y", "--", "z"]
    assert (command.variables, command.backend) == ({"A": "1"}, "torch")
    assert command.launcher_options == ["--max_restarts", "2"]


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        ("import determined as det", True),
        ("def f():\n    from determined.pytorch import PyTorchTrial", True),
        ("from harness import pytorch", True),
        ("import harness  # not determined\ntext = '''\nimport determined\n'''", False),
        ("from .trial import T\nimport determined_utils", False),
        ("def (", False),
    ],
)
def test_a_project_is_known_by_what_its_code_imports(tmp_path, base, expected):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/trial.py").write_text("from . import base")
    (tmp_path / "package/base.py").write_text(base)
    (tmp_path / "unrelated.py").write_text("import determined")
    assert is_determined("package.trial:T", tmp_path) is expected


def test_a_native_project_is_read_as_ever(tmp_path):
    file = tmp_path / "experiment.yaml"
    (tmp_path / "trial.py").write_text("import harness")
    file.write_text("entrypoint: trial:T\nsearcher: {max_length: {epochs: 1}}")
    assert read(file=file) == (load(file).config, None)
    with pytest.raises(ConfigError, match="bind_mounts"):
        read("bind_mounts=[]", file=file)


def test_a_startup_hook_is_mentioned_and_not_run(tmp_path):
    (tmp_path / "startup-hook.sh").write_text(f"touch {tmp_path}/ran")
    (tmp_path / "model_def.py").write_text("import determined")
    (tmp_path / "const.yaml").write_text(CONST.read_text())
    assert "startup-hook.sh is not run" in read(file=tmp_path / "const.yaml")[1].notices[-1]
    assert not (tmp_path / "ran").exists()
