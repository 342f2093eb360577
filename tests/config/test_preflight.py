"""What needs the project's code is checked before any rank starts, and leaves no trace."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

from harness.config import ConfigError
from harness.errors import HarnessError
from harness.experiment.preflight import preflight

ENTRYPOINT = "entrypoint: trial:Mine\n"
OWN_RECIPE = """\
import registry

@registry.register("preflight.Own")
def own(params, rate=0.1):
    raise AssertionError("a check builds nothing")

class Mine: ...
"""


@pytest.fixture
def check(read):
    def check(text, **modules):
        for name, source in ({"trial": "class Mine: ...\nnumber = 1"} | modules).items():
            Path(f"{name}.py").write_text(source)
        preflight(read(text))

    return check


@pytest.mark.parametrize(
    ("entrypoint", "message"),
    [
        ("trail:Mine", "did you mean 'trial'?"),
        ("trial:Mien", "trial has no 'Mien'; did you mean 'Mine'?"),
        ("trial.py:Mine", "did you mean 'trial'?"),
        ("trial.py", "as in trial:MyTrial"),
        ("trial.Mine", "expected module:name"),
        ("trial:number", "not a class"),
    ],
)
def test_a_missing_trial_is_a_fault_of_the_file(check, entrypoint, message):
    with pytest.raises(ConfigError, match=r"^experiment\.yaml:2: entrypoint: ") as caught:
        check(f"name: a\nentrypoint: {entrypoint}")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import not_installed_anywhere", "ModuleNotFoundError"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_failing_import_shows_the_user_s_traceback_alone(check, source, kind):
    with pytest.raises(HarnessError) as caught:
        check(ENTRYPOINT, trial=f"\n{source}")
    text = str(caught.value)
    assert (caught.value.exit_code, text.count('File "')) == (1, 1)
    assert 'trial.py", line 2' in text
    assert kind in text


@pytest.mark.parametrize("module", ["my-trial", "01_trial"])
def test_a_module_s_name_need_not_be_an_identifier(check, module):
    with pytest.raises(ConfigError, match=f"{module} has no 'Mien'; did you mean 'Mine'"):
        check(f"entrypoint: {module}:Mien", **{module: "class Mine: ..."})
    check(f"entrypoint: {module}:Mine")


def test_a_folder_that_an_installed_package_hides_is_explained(check, tmp_path, monkeypatch):
    for file in "site-packages/parts/__init__.py", "parts/model.py":
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("class Mine: ...")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    with pytest.raises(ConfigError, match=r"hides its folder, so add an __init__\.py"):
        check("entrypoint: parts.model:Mine")
    del sys.modules["parts"]
    Path("parts/__init__.py").touch()
    check("entrypoint: parts.model:Mine")
    with pytest.raises(ConfigError, match=r"did you mean 'parts\.model'"):
        check("entrypoint: parts.modle:Mine")


def test_a_wrong_argument_in_a_later_choice_is_found_on_its_own_line(check):
    with pytest.raises(ConfigError) as caught:
        check("""
            hyperparameters:
              optimizer:
                type: categorical
                vals:
                  - {recipe: torch.SGD, args: {momentum: 0.9}}
                  - {recipe: torch.SGD, args: {momentun: 0.9}}
            optimizers:
              main: ${hyperparameters.optimizer}
        """)
    assert str(caught.value).startswith("experiment.yaml:6: optimizers.main.args.momentun: ")
    assert "did you mean 'momentum'?" in str(caught.value)


def test_choices_are_checked_in_combination(check):
    with pytest.raises(ConfigError, match=r"torch\.Adam takes no 'nesterov'"):
        check("""
            hyperparameters:
              recipe: {type: categorical, vals: [torch.SGD, torch.Adam]}
              args: {type: categorical, vals: [{}, {nesterov: false}]}
            optimizers:
              main: {recipe: ${hyperparameters.recipe}, args: ${hyperparameters.args}}
        """)


def test_the_project_s_own_recipes_are_known_each_time(check):
    text = ENTRYPOINT + "optimizers: {main: {recipe: preflight.Own, args: {rate: 1}}}"
    check(text, trial=OWN_RECIPE)
    with pytest.raises(ConfigError, match="did you mean 'rate'"):
        check(text.replace("rate", "rat"), trial=OWN_RECIPE)


def test_all_that_is_missing_is_listed_together(check):
    with pytest.raises(ConfigError) as caught:
        check("""
            entrypoint: trial:Other
            optimizers: {a: {recipe: torch.SGD, args: {rate: 1}}, b: {recipe: would.Be.Registered}}
            callbacks: {log: {callback: trial:Logger}}
            initial_weights: nowhere.pt
        """)
    assert [line.split(": ")[1] for line in str(caught.value).splitlines()] == [
        "entrypoint",
        "optimizers.a.args.rate",
        "callbacks.log.callback",
        "initial_weights",
    ]


def test_one_project_s_modules_do_not_reach_the_next(read, tmp_path):
    before = sys.path.copy(), Path.cwd()
    for name in ("First", "Second"):
        project = tmp_path / name
        (project / "parts").mkdir(parents=True)
        (project / "parts" / "model.py").write_text(f"class {name}: ...")
        (project / "trial.py").write_text("from parts.model import *")
        preflight(read(f"entrypoint: trial:{name}", project=project))
        assert "parts.model" not in sys.modules
    assert (sys.path, Path.cwd()) == before


def test_a_loaded_module_of_the_same_name_stands_aside_and_comes_back(check, monkeypatch):
    import registry

    monkeypatch.setitem(sys.modules, "trial", earlier := ModuleType("trial"))
    check(ENTRYPOINT, trial="from registry import Mine", registry="class Mine: ...")
    assert (sys.modules["trial"], sys.modules["registry"]) == (earlier, registry)
