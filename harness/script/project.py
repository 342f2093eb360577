"""What the commands need of a project whose entrypoint is a script."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from harness.config import Experiment, Problem
from harness.experiment.project import Project
from harness.script.command import ScriptCommand

if TYPE_CHECKING:
    from harness.job import Outcome


class ScriptProject(Project):
    """Its entrypoint is a command, whose script calls `harness.init()`."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.work = _train
        try:
            command = ScriptCommand.parse(experiment.config.entrypoint or "")
        except Problem as problem:
            raise experiment.error(problem.path, problem.message) from None
        if not (command.is_module or (file := experiment.project / command.argv[0]).is_file()):
            raise experiment.error(("entrypoint",), f"{file} does not exist")


def _train(*arguments: Any) -> Outcome:
    from harness.script.host import train  # It imports torch, which only the ranks need.

    return train(*arguments)
