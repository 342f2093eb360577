"""The results so far, and the Markdown page that shows them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tools.gpu_check.environment import Machine
from tools.gpu_check.steps import StepResult

_LINES_SHOWN = 40
_REASONS_SHOWN = 8
_TESTS_NAMED = 6


@dataclass
class PartResult:
    """A part's steps so far, of `planned` in all."""

    started: str
    planned: int
    steps: list[StepResult] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        verdicts = [step.verdict for step in self.steps]
        for worst in ("failed", "out of time"):
            if worst in verdicts:
                return worst
        return "passed" if len(self.steps) == self.planned else "interrupted"


class Results:
    """Kept in `file`, so that parts that are run one at a time add up to one page."""

    def __init__(self, file: Path, machine: Machine, rehearsal: bool) -> None:
        self._file, self.machine, self.rehearsal = file, machine, rehearsal
        self._setting = {"rehearsal": rehearsal, **asdict(machine)}
        self.parts: dict[str, PartResult] = {}
        stored = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
        if stored.get("setting") == self._setting:  # A rehearsal's must never pass for a GPU's.
            for name, part in stored["parts"].items():
                steps = [StepResult(**step) for step in part["steps"]]
                self.parts[name] = PartResult(part["started"], part["planned"], steps)

    def save(self) -> None:
        parts = {name: asdict(part) for name, part in self.parts.items()}
        draft = self._file.with_suffix(".partial")
        draft.write_text(json.dumps({"setting": self._setting, "parts": parts}), encoding="utf-8")
        draft.replace(self._file)


def render(results: Results, names: Sequence[str]) -> str:
    """`names` are all the parts, whether or not they have been run."""
    machine = results.machine
    software = f"{machine.cores} cores, Python {machine.python} and torch {machine.torch}"
    if results.rehearsal:
        blocks = [
            "# A rehearsal of the GPU check",
            f"**Nothing on this page ran on a GPU.** The same commands and tests ran on the CPU, "
            f"with {software}. That shows that the check works, and nothing about GPUs.",
        ]
    else:
        gpus = ", ".join(f"{count} x {name}" for name, count in Counter(machine.gpus).items())
        blocks = ["# The GPU check", f"Run on {gpus}, with {software}."]
        if len(machine.gpus) == 1:
            blocks.append(
                "Two ranks share the one GPU, and NCCL joins them by sockets. Their results hold, "
                "but their times say little about two GPUs."
            )

    rows = ["| Part | Result | Tests | Seconds | Started |", "|---|---|---|---|---|"]
    rows += [_row(name, results.parts.get(name)) for name in names]
    blocks.append("\n".join(rows))
    for name in filter(results.parts.__contains__, names):
        blocks.append(f"## {name}")
        for step in results.parts[name].steps:
            blocks += _describe(step)
    return "\n\n".join(blocks) + "\n"


def count_tests(steps: Sequence[StepResult]) -> str:
    counts = Counter(outcome for step in steps for outcome, _ in step.tests.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def _row(name: str, part: PartResult | None) -> str:
    if part is None:
        return f"| {name} | not run | | | |"
    verdict = part.verdict if part.verdict == "passed" else f"**{part.verdict}**"
    seconds = sum(step.seconds for step in part.steps)
    return f"| {name} | {verdict} | {count_tests(part.steps)} | {seconds:.0f} | {part.started} |"


def _describe(step: StepResult) -> Iterator[str]:
    counts = f" Tests: {count_tests([step])}." if step.tests else ""
    yield f"`{step.command}`: {step.verdict}, after {step.seconds:.0f} s.{counts}"
    if step.tables.strip():
        yield step.tables.strip()
    reasons = list(_explain_tests(step))
    yield from reasons
    is_told_above = step.tests or step.tables.strip()
    ended_early = any(outcome == "interrupted" for outcome, _ in step.tests.values())
    is_unexplained = step.verdict != "passed" and (ended_early or not reasons)
    if step.output.strip() and (is_unexplained or not is_told_above):
        yield _fenced(step.output)


def _explain_tests(step: StepResult) -> Iterator[str]:
    """Tests that end on the same words are shown together, since one fault often fails many."""
    alike = defaultdict(list)
    for test, (outcome, detail) in step.tests.items():
        if outcome not in ("passed", "not reached"):
            last_line = detail.strip().rpartition("\n")[2]
            alike[outcome, re.sub(r"[\d.e+-]*\d", "0", last_line)].append(test)
    for index, ((outcome, _), tests) in enumerate(alike.items()):
        named = ", ".join(f"`{test}`" for test in tests[:_TESTS_NAMED])
        more = f" and {len(tests) - _TESTS_NAMED} more" if len(tests) > _TESTS_NAMED else ""
        yield f"**{outcome.capitalize()}:** {named}{more}."
        if detail := step.tests[tests[0]][1].strip():
            yield _fenced(detail, _LINES_SHOWN if index < _REASONS_SHOWN else 3)


def _fenced(text: str, lines: int = _LINES_SHOWN) -> str:
    """The end of `text`, in a fence that no backticks inside it can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return "\n".join([f"{fence}text", *text.strip("\n").splitlines()[-lines:], fence])
