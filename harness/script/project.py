"""What the commands need of a project whose entrypoint is a script."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from harness.config import Config, Experiment, Problem
from harness.config.amend import amend
from harness.experiment.project import Project
from harness.script.command import ScriptCommand

if TYPE_CHECKING:
    from harness.job import Outcome
    from harness.training.offline import Plan


class ScriptProject(Project):
    """Its entrypoint is a command, whose script calls `harness.init()`."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.work = _train
        refuse_micro_batches(experiment)
        try:
            command = ScriptCommand.parse(experiment.config.entrypoint or "")
        except Problem as problem:
            raise experiment.error(problem.path, problem.message) from None
        if not (command.is_module or (file := experiment.project / command.argv[0]).is_file()):
            raise experiment.error(("entrypoint",), f"{file} does not exist")

    def dry_run(self) -> tuple[Config, Plan]:
        """With the length of the script's first loop, unless the file has one."""
        from harness.experiment.preflight import dry_run
        from harness.script.plan import describe_script

        config, plan = dry_run(self.experiment, make_plan=describe_script)
        if config.searcher.max_length.is_open and plan.epochs:
            config = amend(config, {"searcher.max_length": {"epochs": plan.epochs}})
        return config, plan


def refuse_micro_batches(experiment: Experiment) -> None:
    for values in experiment.points_to_check():
        if experiment.resolve(values).optimizations.micro_batch_size:
            raise experiment.error(
                ("optimizations", "micro_batch_size"),
                "a script's loop body cannot be run once for each piece. To save memory, give the "
                "loader a smaller batch_size and set optimizations.aggregation_frequency; for the "
                "same bits on any number of ranks, write a `harness.Trial`",
                values,
            )


def _train(*arguments: Any) -> Outcome:
    from harness.script.host import train  # It imports torch, which only the ranks need.

    return train(*arguments)
