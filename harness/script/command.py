"""Reads an entrypoint that is a command, and runs its script in this process."""

from __future__ import annotations

import os
import re
import runpy
import shlex
import sys
from dataclasses import dataclass, field

from harness.config import Problem
from harness.config.problems import shown
from harness.errors import HarnessError
from harness.job import Interrupted

_PYTHON = re.compile(r"(.*/)?python[0-9.]*")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)


@dataclass
class ScriptCommand:
    """What follows `python`, and the variables that are set before it."""

    argv: list[str]
    """The script or module, and its arguments."""
    is_module: bool = False
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, entrypoint: str | list[str]) -> ScriptCommand:
        words = _split(entrypoint) if isinstance(entrypoint, str) else list(entrypoint)
        variables = {}
        while words and _ASSIGNMENT.fullmatch(words[0]):
            name, _, value = words.pop(0).partition("=")
            variables[name] = value
        return cls(*_python_arguments(words), variables)

    def run(self) -> None:
        """As `python` would, but here, where the rank's collectives are."""
        script, before = self.argv[0], sys.argv
        os.environ.update(self.variables)
        sys.argv = list(self.argv)
        try:
            if self.is_module:
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
                runpy.run_path(script, run_name="__main__")
        except SystemExit as exit:
            if exit.code and not isinstance(exit, Interrupted):
                raise HarnessError(f"{script} exited with {exit.code!r}.") from None
        finally:
            sys.argv = before


def _python_arguments(words: list[str]) -> tuple[list[str], bool]:
    """The script or module with its arguments, and whether it is a module."""
    if words and words[0].endswith(".py"):
        return words, False
    if words and not _PYTHON.fullmatch(words[0]):
        raise entrypoint_problem(
            f"cannot run {shown(words[0])}; give the Python script that it leads to, as in "
            "`python3 train.py`"
        )
    rest = words[1:]
    while rest and rest[0] in ("-u", "-B", "-W", "-X"):
        rest = rest[2:] if rest[0] in ("-W", "-X") else rest[1:]
    is_module = rest[:1] == ["-m"]
    if not (rest := rest[is_module:]) or rest[0].startswith("-"):
        found = f", not {shown(rest[0])}" if rest else ""
        raise entrypoint_problem(f"expected a script, as in `python3 train.py`{found}")
    return rest, is_module


def _split(text: str) -> list[str]:
    def expand(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        return os.environ.get(name, "") if name else found[0]

    text = re.sub(r"'[^']*'|\$(\w+)|\$\{(\w+)\}", expand, text.replace("\\\n", " ").strip())
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise entrypoint_problem(f"cannot be split into words: {str(error).lower()}") from None
    unquoted = re.sub(r"""\\.|'[^']*'|"[^"]*\"""", "", text)
    if operator := re.search(r"[&|;<>`\n]+|\$\(", unquoted):
        raise entrypoint_problem(
            f"{operator[0]!r} needs a shell, but the script runs inside each rank. Run the other "
            "commands yourself, and pass --set 'entrypoint=python3 train.py'"
        )
    return words


def entrypoint_problem(message: str) -> Problem:
    return Problem(("entrypoint",), message)
