"""What `--debug` changes in an experiment, and what it leaves of the calling process."""

from __future__ import annotations

import sys
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.config import Config, Experiment
from harness.config.amend import amend, as_single
from harness.errors import UsageError
from harness.experiment.preflight import preflight
from harness.formatting import nearby
from harness.launch.external import external_launch
from harness.project import forgetting_imports
from harness.runs.summary import SEARCH_FILE


def for_debugging(config: Config) -> Config:
    """One trial on one rank of this machine, which is never restarted."""
    changes: dict[str, object] = {
        "resources.slots_per_trial": min(config.resources.slots_per_trial, 1),
        "resources.min_slots": None,
        "distributed.hosts": [],
        "max_restarts": 0,
    }
    return amend(as_single(config), changes)


def check_can_debug(output: Path | None) -> None:
    if launch := external_launch():
        raise UsageError(
            f"--debug trains one rank, but {launch.launcher} has started {launch.size}. "
            "Run the command by itself."
        )
    if output and (output / SEARCH_FILE).is_file():
        raise UsageError(
            f"{nearby(output)} holds a search, but --debug trains one trial. To debug the first, "
            f"run {nearby(output / 'trials' / '0001' / 'config.yaml')} with another --output."
        )


@contextmanager
def importing_here(experiment: Experiment, *, resuming: bool) -> Iterator[None]:
    """Around a trial that this process imports. The next one will see edits to its code.

    The project is imported only once, and after the seed is set, as on a rank. So `preflight` runs
    only after a failure, to find the line of the file that is at fault.
    """
    with ExitStack() as stack:
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.enter_context(forgetting_imports(experiment.project))
        try:
            yield
        except UsageError:
            preflight(experiment, resuming=resuming)
            raise
        except BdbQuit as error:
            if "DataLoader worker" not in str(error):  # torch raises it again with these words.
                raise
            raise UsageError(
                "A loader's worker has no terminal, so it cannot stop at a breakpoint. Give that "
                "loader `num_workers=0` while you debug."
            ) from None
