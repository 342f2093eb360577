"""The first page's commands, typed into a shell, do what the page says."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.runs import read_metrics
from tests.docs.pages import ROOT, blocks

pytestmark = pytest.mark.long

PAGE = ROOT / "docs" / "getting-started.md"


def test_the_first_page_leads_to_a_verified_run_on_two_ranks(tmp_path):
    install, *steps = blocks("sh", pages=[PAGE])
    assert "pip install" in install.text  # `make wheel-check` tests installing.
    shell = subprocess.run(
        ["bash", "-ec", "".join(step.text for step in steps)],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert shell.returncode == 0, shell.stdout + shell.stderr

    [promised] = blocks("text", pages=[PAGE])
    assert set(promised.text.splitlines()) <= set(shell.stdout.splitlines())
    one, two = (tmp_path / "spirals" / "runs" / name for name in ("one", "two"))
    assert last_validation(two) == pytest.approx(last_validation(one), rel=1e-3)
    assert (two / "logs" / "rank-1.log").exists()
    assert (two / "report.html").exists()


def last_validation(run):
    rows = read_metrics(run / "metrics.jsonl")
    return [row["metrics"] for row in rows if row["kind"] == "validation"][-1]
