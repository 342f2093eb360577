"""Runs this environment's pip, so that the user's index settings apply."""

import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.errors import HarnessError

_ERROR_LINE = re.compile(r"\berror\b[: ]|undefined reference|Killed", re.IGNORECASE)
_LEADING_FOLDERS = re.compile(r"^/\S*/(?=[^/\s]+/[^/\s]+:\d+:)")
_LINES_SHOWN = 6
_LINE_WIDTH = 300


def run_pip(
    arguments: Sequence[str | Path],
    *,
    log: Path,
    failure: str,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] = lambda line: None,
) -> None:
    """Appends pip's output to `log`. If pip fails, raises `failure` with the first errors."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]
    lines = []
    with (
        log.open("a", buffering=1, encoding="utf-8") as log_file,
        subprocess.Popen(
            [*command, *map(str, arguments)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as pip,
    ):
        for line in pip.stdout or ():
            log_file.write(line)
            lines.append(line.strip())
            on_line(line)
    if pip.returncode != 0:
        raise HarnessError(f"{failure}\n{_excerpt(lines)}\nThe whole output is in {log}.")


def _excerpt(lines: list[str]) -> str:
    errors = [line for line in lines if _ERROR_LINE.search(line)]
    shown = errors[:_LINES_SHOWN] or lines[-_LINES_SHOWN:]
    # The path of a compiler's source file would otherwise fill the line.
    return "\n".join(f"  {_LEADING_FOLDERS.sub('', line)[:_LINE_WIDTH]}" for line in shown)
