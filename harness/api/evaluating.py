"""`harness.evaluate`: everything that the command of that name does."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from harness.api.projects import Folder
from harness.api.trained import use_checkpoint
from harness.determined.detection import state_file
from harness.errors import HarnessError, UsageError
from harness.experiment.recap import REPORT_FILE
from harness.launch.external import external_rank
from harness.runs.checkpoints import Checkpoint, open_checkpoint
from harness.runs.locations import locate_store
from harness.runs.paths import existing_or_expanded
from harness.runs.summary import SEARCH_FILE, is_run_or_search, read, runs_of
from harness.runs.tested import RecordedTest, read_tests, record_test
from harness.training import offline

_WORK = {"validation": offline.evaluate, "test": offline.test}
_WHERE_IT_RUNS = "resources", "distributed"


def evaluate(
    location: str | os.PathLike[str],
    *,
    on: Literal["validation", "test"] = "validation",
    project: Folder = None,
    trial: Callable[..., Any] | None = None,
    overrides: Sequence[str] = (),
    best: bool = False,
) -> dict[str, Any]:
    """Evaluate a checkpoint, a run's latest (or `best`) one, or a search's best.

    A result `on` the test data is recorded in the run. The trial is imported from the folder that
    it was trained in, or from `project`. It runs in one process unless `overrides` say otherwise.
    """
    if on not in _WORK:
        raise UsageError(f"A trial is evaluated on 'validation' or on 'test', not on {on!r}.")
    if state_file(location):
        raise UsageError(
            f"{location} is a checkpoint of Determined's. To validate it, run its project with "
            f"--set initial_weights={location} --set perform_initial_validation=true."
        )
    checkpoint = open_checkpoint(location, best=best)
    run = _run_to_record_in(location, checkpoint) if on == "test" and not external_rank() else None
    metrics = use_checkpoint(
        location, checkpoint, _WORK[on], project=project, trial=trial, overrides=overrides
    )
    if run:
        changes = [each for each in overrides if not each.lstrip().startswith(_WHERE_IT_RUNS)]
        _record(run, RecordedTest(metrics, checkpoint.batches, checkpoint.location, changes))
    return metrics


def _run_to_record_in(location: str | os.PathLike[str], checkpoint: Checkpoint) -> Path | None:
    """The run that was named, the search's trial, or the run whose folder holds the checkpoint."""
    named = Path(os.path.abspath(existing_or_expanded(location)))
    store = os.path.realpath(os.path.dirname(checkpoint.location))
    for folder in filter(is_run_or_search, [named, *named.parents[:2]]):
        for run in runs_of([read(folder)]):
            if run.config and os.path.realpath(locate_store(run.path, run.record)) == store:
                read_tests(run.path)  # If they are damaged, say so before the work.
                return run.path
    warnings.warn(
        f"{location} is not in a run's folder, so the result is not recorded. To record it, name "
        "the run.",
        stacklevel=1,
    )
    return None


def _record(run: Path, result: RecordedTest) -> None:
    """A folder that cannot be written is no reason to withhold the result."""
    from harness.runs.report import write_report

    search = run.parent.parent
    reported = [run, search] if (search / SEARCH_FILE).is_file() else [run]
    failure = "The result is not recorded"
    try:
        record_test(run, result)
        failure = "The result is recorded, but is not in the report"
        for folder in reported:
            write_report([folder], folder / REPORT_FILE)
    except HarnessError as error:
        warnings.warn(f"{failure}. {error}", stacklevel=1)
