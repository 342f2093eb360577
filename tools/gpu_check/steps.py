"""Runs one command of a part, within the time that the part has left."""

import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tools.gpu_check import CHECKOUT
from tools.gpu_check.recorder import FILE_VARIABLE

_PLUGINS = ("pytest_timeout", "tools.gpu_check.recorder")
_PYTEST_OPTIONS = ("-q", "--tb=short", "--continue-on-collection-errors")


@dataclass(frozen=True)
class Step:
    """The words after `python -m`."""

    command: Sequence[str]
    prints_markdown: bool = False


@dataclass
class StepResult:
    """What a step printed, and how it ended."""

    command: str
    verdict: Literal["passed", "failed", "out of time"]
    seconds: float
    output: str = ""
    tables: str = ""
    """The standard output of a step that prints Markdown. The rest is in `output`."""
    tests: dict[str, list[str]] = field(default_factory=dict)
    """Each test's outcome, and the reason for it."""


def run_step(
    step: Step, python: Path, variables: Mapping[str, str], seconds: float, logs: Path
) -> StepResult:
    """`logs` is a new folder for what the step writes."""
    shown = shlex.join(["python", "-m", *step.command])
    if seconds <= 0:
        return StepResult(shown, "out of time", 0.0)
    logs.mkdir(parents=True)
    output, tables, outcomes = logs / "output.log", logs / "tables.md", logs / "tests.jsonl"
    outcomes.touch()
    command = [str(python), "-m", *step.command]
    if is_pytest := step.command[0] == "pytest":
        command += [*_PYTEST_OPTIONS, *(f"-p{plugin}" for plugin in _PLUGINS)]

    started = time.monotonic()
    with output.open("w") as output_file, tables.open("w") as tables_file:
        process = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env={**variables, FILE_VARIABLE: str(outcomes)},
            stdin=subprocess.DEVNULL,
            stdout=tables_file if step.prints_markdown else output_file,
            stderr=output_file,
            preexec_fn=os.setpgrp,
        )
    status = _wait_and_end_group(process, seconds)

    tests = {}
    for line in _text_of(outcomes).split("\n")[:-1]:  # What follows the last newline is torn.
        test, *outcome = json.loads(line)
        tests[test] = outcome
    result = StepResult(
        shown, "passed", time.monotonic() - started, _text_of(output), _text_of(tables), tests
    )
    seen = {outcome for outcome, _ in tests.values()}
    # pytest succeeds when it skips every test, as it does where it finds no GPU.
    if status or "failed" in seen or (status == 0 and is_pytest and "passed" not in seen):
        result.verdict = "failed"
    elif status is None:
        result.verdict = "out of time"
    return result


def _wait_and_end_group(process: "subprocess.Popen[bytes]", seconds: float) -> int | None:
    """The exit status, or None if time ran out. No rank may stay on the GPU for the next step."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")
