"""The tests that need a GPU. `make gpu-check ARGS=--rehearse` runs them on the CPU instead."""

import os

import pytest

REHEARSAL = bool(os.environ.get("GPU_CHECK_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"

on_gpu = [] if REHEARSAL else pytest.mark.gpu
"""The `pytestmark` of every file here."""

not_rehearsed = pytest.mark.skipif(REHEARSAL, reason="It has no meaning on the CPU.")
