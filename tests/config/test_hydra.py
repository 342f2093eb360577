"""The manual's paragraph on Hydra, with Hydra itself."""

import logging
import runpy
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from harness.config import load
from tests.runs.in_process import one_rank_here, serial, write_project

APP = """
import hydra, harness

@hydra.main(config_path=".", config_name="experiment", version_base=None)
def main(cfg):
    run = harness.run(cfg, project=hydra.utils.get_original_cwd(), quiet=True)
    weights[cfg.hyperparameters.slope] = harness.load_trial(run.folder).model.weight.item()

main()
"""


@pytest.mark.slow
def test_a_multirun_with_a_group_trains_each_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    groups = ["_self_", {"length": "short"}]
    write_project(tmp_path, defaults=groups, entrypoint="own_trial:Slope", labels=["a"])
    Path("own_trial.py").write_text("from tests.runs.in_process import Slope")
    Path("length").mkdir()
    Path("length/short.yaml").write_text("# @package searcher\nmax_length: {batches: 3}")
    Path("app.py").write_text(APP)
    flags = ["--multirun", "hyperparameters.slope=2,3", "hydra.job.chdir=true"]
    monkeypatch.setattr(sys, "argv", ["app.py", *flags])
    monkeypatch.setattr(logging.config, "dictConfig", lambda _: None)  # pytest's handlers stay.
    with one_rank_here():
        runpy.run_path(str(tmp_path / "app.py"), {"weights": (weights := {})}, "__main__")
    assert weights == {slope: serial([slope] * 3) for slope in (2, 3)}


def test_an_escaped_reference_is_left_to_the_harness():
    cfg = OmegaConf.create(r"""
        hyperparameters:
          lr: {type: categorical, vals: [0.1, 0.2]}
        optimizers:
          main:
            recipe: torch.SGD
            args:
              lr: \${hyperparameters.lr}
        searcher: {name: grid, max_length: {epochs: 1}}
    """)
    assert load(cfg).resolve({("lr",): 0.2}).optimizers["main"].args == {"lr": 0.2}
