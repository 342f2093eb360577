"""`test_results.json`: what a run's checkpoints scored on the test data.

It is apart from the run's record, which only training writes, and whose time is the run's end.
"""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.runs.files import read_document, write_document
from harness.runs.lock import exclusive

TEST_RESULTS_FILE = "test_results.json"
_FORMAT = 1
_SHAPE: dict[str, Any] = {
    "metrics": dict,
    "batches": int,
    "checkpoint": str | None,
    "overrides": list,
    "time": int | float,
}


@dataclass(frozen=True)
class RecordedTest:
    """One evaluation on the test data."""

    metrics: dict[str, Any]
    batches: int
    """How many the weights had been trained on."""
    checkpoint: str | None
    """None if a script tested the weights that it had at that moment."""
    overrides: list[str]
    """What was set differently from training, other than where it ran."""
    time: float = field(default_factory=time.time)

    @property
    def subject(self) -> str:
        """What was tested, in words. A later result of the same subject replaces an earlier."""
        weights = "checkpoint at" if self.checkpoint else "weights held after"
        changes = f", with {' '.join(map(str, self.overrides))}" if self.overrides else ""
        return f"{weights} batch {self.batches:,}{changes}"


def read_tests(folder: Path) -> list[RecordedTest]:
    """Oldest first. Raises UsageError if the file is damaged."""
    path = folder / TEST_RESULTS_FILE
    if not path.exists():
        return []
    try:
        results = read_document(path, _FORMAT, {"results": list})["results"]
        if not all(map(_is_result, results)):
            raise UsageError(f"{path} is damaged: one of its results is not valid.")
    except UsageError as error:
        raise UsageError(f"{error} To record results afresh, move that file away.") from None
    return [RecordedTest(**{key: each[key] for key in _SHAPE}) for each in results]


def record_test(folder: Path, result: RecordedTest) -> None:
    """The run may be training meanwhile, and other commands may be testing it."""
    with exclusive(folder / ".record.lock"):
        others = [each for each in read_tests(folder) if each.subject != result.subject]
        document = {"format": _FORMAT, "results": [asdict(each) for each in (*others, result)]}
        write_document(folder / TEST_RESULTS_FILE, document)


def _is_result(found: Any) -> bool:
    return isinstance(found, dict) and all(
        key in found and isinstance(found[key], kind) for key, kind in _SHAPE.items()
    )
