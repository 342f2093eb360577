"""What is read from a project's source before it runs: its folder, its kind, and what we lack."""

import sys
from importlib.util import spec_from_file_location
from types import SimpleNamespace

import pytest

from harness.api.projects import open_project
from harness.config import ConfigError
from harness.errors import UsageError

DET = "import determined as det\n"
MAIN = DET + "def main():\n    {}\nif __name__ == '__main__':\n    main()\n"
OLD_TRIAL = """
class T(PyTorchTrial):
    def build_model(self): ...
    def optimizer(self, model): ...
    def train_batch(self, batch, model, epoch_idx, batch_idx): ...
"""


def opened(folder, code, entrypoint="python3 train.py", helper="", **keys):
    (folder / "train.py").write_text(code)
    (folder / "helper.py").write_text(helper)
    return open_project({"entrypoint": entrypoint, **keys}, project=folder)


@pytest.mark.parametrize(
    ("code", "entrypoint", "words"),
    [
        ("from determined import keras", "train:T", "Keras (train.py:1): determined.keras"),
        ("import helper", "python3 train.py", "DeepSpeed (helper.py:1)"),
        (MAIN.format("det.keras.load()"), "python3 -m train", "Keras (train.py:3)"),
        (MAIN.format("det.core.DistributedContext.from_deepspeed()"), "train.py -v", "DeepSpeed"),
        ("", "python3 a.py && python3 -m determined.launch.deepspeed b.py", "DeepSpeed"),
        ("", "python3 -m determined.launch.tensorflow -- python3 train.py", "Keras"),
        ("from determined import keras", "pip install x && python3 train.py", "Keras"),
        (DET + OLD_TRIAL, "train:T", "build_model API (train.py:3)"),
    ],
)
def test_another_api_is_the_one_complaint(tmp_path, code, entrypoint, words):
    faulty = {"searcher": {"name": "custom", "max_length": 4}, "unknown": 1}
    helper = "from determined.pytorch import deepspeed"
    with pytest.raises(ConfigError) as refusal:
        opened(tmp_path, code, entrypoint, helper, **faulty)
    assert words in str(refusal.value)
    assert str(refusal.value).count("is not supported") == len(str(refusal.value).splitlines()) == 1


@pytest.mark.parametrize(
    "code",
    [
        MAIN.format("if FAST: det.core.DistributedContext.from_deepspeed()"),
        MAIN.format("if SLOW: return\n    det.keras.load()"),
        "from determined.experimental import core_v2",
        DET + "def unused():\n    import determined.keras",
        DET + "try:\n    import helper\nexcept ImportError:\n    pass",
    ],
)
def test_what_may_never_run_is_not_refused(tmp_path, code):
    assert opened(tmp_path, code, helper="import determined.keras").translation.has_own_loop


@pytest.mark.parametrize(
    ("code", "own_loop", "once"),
    [
        ("print()", True, True),
        (DET + "det.core.init()", True, False),
        ("import torch.distributed as d\nd.init_process_group()", True, False),
        (DET + "det.core.init(distributed=det.core.DummyDistributedContext())", True, True),
        (DET + "import torch.multiprocessing as mp\nmp.spawn(det.core.init)", True, True),
        ("from determined.pytorch import init as begin\nimport subprocess\nbegin()", False, False),
    ],
)
def test_a_script_without_a_launcher_gets_the_ranks_that_it_expects(tmp_path, code, own_loop, once):
    translation = opened(tmp_path, code, resources={"slots_per_trial": 2}).translation
    assert (translation.has_own_loop, translation.runs_once) == (own_loop, once)


def test_a_script_whose_name_has_a_variable_is_read(tmp_path):
    environment = {"environment_variables": ["STAGE=train"]}
    code, entrypoint = DET + "det.pytorch.init()", "python3 $STAGE.py"
    assert not opened(tmp_path, code, entrypoint, environment=environment).translation.has_own_loop


def test_a_native_script_is_not_determineds(tmp_path):
    code = "import harness\nharness.init()"
    assert type(opened(tmp_path, code)).__name__ == "ScriptProject"
    with pytest.raises(ConfigError, match="cannot have Determined's launchers"):
        opened(tmp_path, code, "python -m determined.launch.horovod python train.py")


def test_a_length_without_a_unit_is_left_to_the_script(tmp_path):
    searcher = {"max_length": 4}
    fitted = opened(tmp_path, DET + "det.pytorch.init()", searcher=searcher)
    assert fitted.translation.length_from == "script"
    assert opened(tmp_path, DET, searcher=searcher).experiment.config.searcher.max_length.value == 4
    with pytest.raises(ConfigError, match="give a unit"):
        opened(tmp_path, DET, "train:T", searcher=searcher)


def test_a_script_with_its_own_loop_is_checked_without_being_run(tmp_path):
    project = opened(tmp_path, "raise SystemExit(1)", optimizations={"aggregation_frequency": 2})
    assert "own loop: optimizations.aggregation_frequency" in project.translation.notices[0]
    assert "was not run" in project.dry_run()[1].notices[0]
    with pytest.raises(UsageError, match="cannot verify it"):
        project.to_verify()


@pytest.mark.parametrize("entrypoint", ["model:T", "python3 model.py"])
def test_a_file_in_a_sub_folder_is_told_of_its_project(tmp_path, monkeypatch, entrypoint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(DET)
    (file := tmp_path / "configs/const.yaml").parent.mkdir()
    length = "searcher: {max_length: {batches: 1}}"
    file.write_text(f"entrypoint: {entrypoint}\nrecords_per_epoch: 1\n{length}")
    with pytest.raises(ConfigError, match=r":1: entrypoint: model.* add --project \.$"):
        open_project(file)
    assert open_project(file, project=".").experiment.project == tmp_path
    with pytest.raises(UsageError, match="absent is not a folder"):
        open_project(file, project="absent")


@pytest.mark.parametrize("is_installed", [False, True])
def test_code_above_the_file_is_not_refused_if_it_can_be_imported(
    tmp_path, monkeypatch, is_installed
):
    (code := tmp_path / "installed.py").touch()
    (file := tmp_path / "configs/const.yaml").parent.mkdir()
    text = "entrypoint: installed:T\nsearcher: {max_length: {batches: 1}}\n"
    if is_installed:  # as by `pip install -e`
        specs = {"installed": spec_from_file_location("installed", code)}
        finder = SimpleNamespace(find_spec=lambda name, *_: specs.get(name))
        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    else:
        text += "environment: {environment_variables: [PYTHONPATH=..]}"
    file.write_text(text)
    assert open_project(file).experiment.project == file.parent
