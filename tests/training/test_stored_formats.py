"""What a release stored opens in every later one. Never write these folders again: add new ones."""

import shutil
from pathlib import Path

from harness.collectives import SingleProcess
from harness.runs import RunFolder
from tests.exactness import serial
from tests.exactness.patterns import Lookahead
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_job

STORED = Path(__file__).parent / "stored"


class RefusesToStartOver(Lookahead):
    def train(self, x, y, index):
        assert index >= 7
        super().train(x, y, index)


def test_a_run_of_format_1_resumes_in_the_middle_of_a_window(tmp_path):
    """Two ranks stored it after 7 batches."""
    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    assert RunFolder(folder).config().optimizations.aggregation_frequency == 3
    result = run_job(SingleProcess(), *job(RefusesToStartOver, 3), folder)
    assert_same_weights([result], serial.train(Lookahead, 3))
