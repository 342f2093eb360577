"""The manual's Python runs as it stands, and the README's example trains."""

import math
import sys
from pathlib import Path

import pytest

import harness
from harness.cli.project import init
from harness.project import enter_project, forgetting_imports
from optimizer_registry import catalog, families
from tests.docs.pages import PAGES, README, blocks, name_of


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """What the pages refer to: a project from `harness init`, with a run in runs/digits."""
    folder = tmp_path_factory.mktemp("project")
    init(folder)
    overrides = ["searcher.max_length.epochs=1"]
    harness.run(folder / "experiment.yaml", overrides=overrides, output=folder / "runs" / "digits")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if blocks("python", pages=[p])], ids=name_of)
def test_the_blocks_of_a_page_run_in_order(page, project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py"])
    # What a page registers must not reach other tests.
    monkeypatch.setattr(catalog, "_registered", {})
    monkeypatch.setattr(families, "_registered", {})
    namespace = {"__name__": "__main__"}
    with forgetting_imports(project), enter_project(project):
        for block in blocks("python", pages=[page]):
            source = "\n" * (block.line - 1) + block.text  # so tracebacks name the page's lines
            exec(compile(source, str(page), "exec"), namespace)


def test_the_readmes_experiment_trains_its_trial(tmp_path, monkeypatch):
    [trial], [experiment] = blocks("python", pages=[README]), blocks("yaml", pages=[README])
    monkeypatch.chdir(tmp_path)
    Path("trial.py").write_text(trial.text)
    Path("experiment.yaml").write_text(experiment.text)
    result = harness.run("experiment.yaml")
    assert result.state == "completed"
    assert math.isfinite(result.best.best_metric)
