"""`harness check` for a script, which is run as far as its first batch."""

from dataclasses import replace
from typing import NoReturn, cast

from harness.collectives import SingleProcess
from harness.errors import HarnessError
from harness.job import Event, Job
from harness.project import enter_project
from harness.script.host import ScriptHost, StopInspection, run_script
from harness.training.loop import Loop
from harness.training.offline import Plan, plan_of
from harness.training.run_state import RunState
from harness.training.script_trial import ScriptTrial


def describe_script(job: Job) -> Plan:
    events: list[Event] = []
    plans = []

    class PlanningLoop(Loop):
        """Ends the script in place of announcing that it trains."""

        def announce(self, is_again: bool = False) -> NoReturn:
            epochs = cast(ScriptTrial, self.session.trial).lengths[-1]
            plans.append(replace(plan_of(self.session, self.total_batches, events), epochs=epochs))
            raise StopInspection

    with enter_project(job.project):
        run_script(
            ScriptHost(RunState(job, SingleProcess(), events.append), make_loop=PlanningLoop)
        )
    if not plans:
        raise HarnessError("entrypoint: the script ended without calling `context.batches`.")
    return plans[0]
