import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def horovod_copy(tmp_path):
    """A copy of the installed Horovod that a test may damage."""
    spec = importlib.util.find_spec("horovod")
    assert spec is not None, "Horovod is not installed: run `harness install-horovod`"
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(spec.origin).parent, tmp_path / "site/horovod", ignore=ignored)


@pytest.fixture
def stale_horovod(horovod_copy):
    """The same, recorded as built for torch 2.0.1."""
    (horovod_copy / "metadata.json").write_text(json.dumps({"pytorch": "2.0.1"}))
    return horovod_copy


@pytest.fixture
def harness(tmp_path):
    """Runs the command with an empty cache. `.stdout` is all that it printed."""

    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, "-c", "from harness.cli import main; main()", *map(str, arguments)],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run
