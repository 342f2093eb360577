"""A pytest plugin that writes down each outcome at once, so that a killed run keeps them."""

import json
import os
from typing import Any

FILE_VARIABLE = "GPU_CHECK_OUTCOMES"


def pytest_collection_finish(session: Any) -> None:
    for item in session.items:
        _record(item.nodeid, "not reached")


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _record(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _record(nodeid, "interrupted")


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _record(report.nodeid, report.outcome, report.longreprtext)


def _record(test: str, outcome: str, detail: str = "") -> None:
    """A test's last line holds."""
    with open(os.environ[FILE_VARIABLE], "a", encoding="utf-8") as file:
        print(json.dumps([test, outcome, detail]), file=file)
