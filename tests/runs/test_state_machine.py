"""Whatever befalls a run's folder and storage, it gives its own result or says why it cannot."""

import itertools
import json
import math
import os
import re
import shutil
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from harness.runs import RunFolder, read_metrics
from harness.runs.checkpoints import Checkpoint, DamagedCheckpoint
from harness.runs.storage import Storage
from tests.runs.helpers import exit_code, fork
from tests.runs.in_process import (
    BEST,
    FROZEN,
    Slope,
    export,
    one_rank_here,
    serial,
    train,
    write_project,
)

CHOICE = st.integers(0, 59)
"""An index, modulo however many there are. What is drawn must not depend on where a kill fell."""
SOON = st.sampled_from([True, False])
"""Hypothesis tries the first of its choices first, and most often."""
IN_STORE = "*/manifest.json", "*/frozen-*", "*/models.safetensors", "batch-*"
CAUSE = re.compile(r"is damaged|is missing|none is found|is not a run's folder|no checkpoint in")
EXCUSE = re.compile(r"Using the one at batch|has no whole checkpoint")


@dataclass
class Run:
    """What the test knows of one folder."""

    name: str
    slopes: list[int] = field(default_factory=list)
    """What each batch was trained on. Each start has a slope of its own, so a mix-up shows."""
    store: str | None = None
    """The name of its folder in `checkpoint_storage`."""
    harmed: bool = False
    """It may fail or fall back: its files were damaged, or its original has trained on."""


class Folders(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        self.patch = self.stack.enter_context(one_rank_here())
        self.patch.setattr("harness.experiment.recap.write_report", lambda *arguments: None)
        self.patch.setattr("harness.training.weights._SMALLEST_FROZEN_FILE", 1)
        self.patch.setenv("SCRATCH", str(self.root / "scratch"))
        self.patch.setattr(Slope, "before_batch", staticmethod(self.note_batch))
        self.project, self.numbers = self.root / "home/project", itertools.count(1)
        self.runs, self.writers = [Run("first")], {}

    def teardown(self):
        self.stack.close()

    @initialize(
        storage=st.sampled_from(["../store", "$SCRATCH/store", "store", None]),
        trial=st.sampled_from(["SlopeWithFrozenWeights", "Slope"]),
    )
    def start(self, storage, trial):
        self.storage, self.has_frozen = storage, trial != "Slope"
        write_project(self.project, storage, entrypoint=f"{Slope.__module__}:{trial}")
        self.resume(0, 3)

    @rule(choice=CHOICE, checkpoints=st.integers(1, 3))
    def resume(self, choice, checkpoints):
        run = self.pick(choice)
        length = 2 * (math.ceil(len(run.slopes) / 2) + checkpoints)
        result = self.watch(run, lambda slope: self.train(run, length, slope))
        if result.code:
            assert run.harmed and CAUSE.search(result.text), result.text
            return
        assert len(run.slopes) == length
        assert self.recorded_batch(run) == length
        rows = read_metrics(self.folder(run) / "metrics.jsonl")
        validated = [row["batches"] for row in rows if row["kind"] == "validation"]
        assert validated == sorted(set(validated))
        assert run.harmed or validated == list(range(2, length + 1, 2))

    @rule(choice=CHOICE, writes=CHOICE)
    def kill(self, choice, writes):
        """With SIGKILL, before one of the next so many changes to the record or the storage."""
        run, left = self.pick(choice), itertools.count(-writes)

        def be_killed(slope):
            def countdown(folder):
                if next(left) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)

            RunFolder.check_is_own = countdown
            assert self.train(run, 1000, slope).code and run.harmed

        code = self.watch(run, lambda slope: exit_code(fork(lambda: be_killed(slope))))
        assert code in (0, -signal.SIGKILL)

    @rule(choice=CHOICE, resume=SOON)
    def copy(self, choice, resume):
        run = self.pick(choice)
        self.runs.append(replace(run, name=f"copy-{next(self.numbers)}"))
        shutil.copytree(self.folder(run), self.folder(self.runs[-1]))
        if resume:
            self.resume(0, 2)

    @rule(choice=CHOICE, resume=SOON)
    def move(self, choice, resume):
        old = self.folder(run := self.pick(choice))
        run.name = f"deeper/moved-{next(self.numbers)}"
        os.renames(old, self.folder(run))
        if resume:
            self.resume(choice, 1)

    @rule()
    def move_project(self):
        old, self.project = self.project, self.root / f"home-{next(self.numbers)}/project"
        self.project.parent.mkdir()
        old.rename(self.project)

    @rule(
        choice=CHOICE,
        pattern=st.sampled_from([*IN_STORE, "run.json", "metrics.jsonl"]),
        which=st.none() | CHOICE,
        delete=SOON,
        resume=SOON,
    )
    def harm(self, choice, pattern, which, delete, resume):
        """Delete or cut short one of the files that match, or all of them."""
        run = self.pick(choice)
        stores = self.root.rglob(run.store) if run.store else [self.folder(run) / "checkpoints"]
        paths = sorted(path for top in [*stores, self.folder(run)] for path in top.glob(pattern))
        for path in paths if which is None or not paths else [paths[which % len(paths)]]:
            if path.is_dir():
                shutil.rmtree(path)
            elif delete:
                path.unlink()
            else:
                os.truncate(path, path.stat().st_size // 2)
        for each in [run, *self.sharing(run)]:
            each.harmed = True
        if resume:
            self.resume(choice, 1)

    @invariant()
    def each_run_exports_its_own_weights(self):
        for run, best in itertools.product(self.runs, [False, True]):
            self.export(run, best)

    def export(self, run, best):
        result = export(self.folder(run), *["--best"] * best)
        if result.code:
            assert run.harmed and CAUSE.search(result.text), result.text
            return
        batches = int(re.search(r"Wrote .*batch-(\d+) to", result.text)[1])
        assert result.weight == serial(run.slopes[:batches])
        assert not self.has_frozen or result.frozen.equal(FROZEN)
        is_wanted = batches == BEST if best else batches >= self.recorded_batch(run)
        # With the metrics gone too, nothing is left to show that there was a better one.
        assert is_wanted or (run.harmed and (EXCUSE.search(result.text) or self.forgot(run)))

    def watch(self, run, action):
        """Do what trains `run`, and check where it began and what it removed."""
        before, recorded = self.whole_checkpoints(), self.recorded_batch(run)
        slope, log = next(self.numbers), self.root / "trained"
        log.write_text("")
        result = action(slope)
        if trained := list(map(int, log.read_text().split())):
            assert 0 < trained[0] <= len(run.slopes) or not run.slopes, "it started over"
            if trained[0] < recorded:
                assert run.harmed
                assert isinstance(result, int) or EXCUSE.search(result.text), result.text
            run.slopes = run.slopes[: trained[0]] + [slope] * len(trained)
        if self.storage and (record := self.record(run)):
            run.store = record["id"]
        if run.store and trained:
            assert self.writers.setdefault(run.store, run) is run, "two folders share a store"
            assert sum(each is run for each in self.writers.values()) == 1, "it left its store"
            for each in self.sharing(run):
                each.harmed = True

        after = self.whole_checkpoints()
        for lost in before - after:
            assert trained and lost.name != f"batch-{BEST:09}"
            assert lost.parent.name == run.store or lost.parent.parent == self.folder(run)
            assert sum(each.name > lost.name for each in lost.parent.iterdir()) >= 2
        return result

    def train(self, run, batches, slope):
        file = self.project / "experiment.yaml"
        return train(file, self.folder(run), batches, f"hyperparameters.slope={slope}")

    def note_batch(self, context, index):
        with (self.root / "trained").open("a") as log:
            print(index, file=log)

    def whole_checkpoints(self):
        whole = set()
        for manifest in self.root.rglob("manifest.json"):
            try:
                Checkpoint(Storage(manifest.parent)).verify()
            except DamagedCheckpoint:
                continue
            whole.add(manifest.parent)
        return whole

    def pick(self, choice):
        return self.runs[-1 - choice % len(self.runs)]

    def folder(self, run):
        return self.project / "runs" / run.name

    def sharing(self, run):
        return [each for each in self.runs if each is not run and each.store == (run.store or "")]

    def record(self, run):
        try:
            return json.loads((self.folder(run) / "run.json").read_text())
        except (OSError, ValueError):
            return {}

    def recorded_batch(self, run):
        return int(self.record(run).get("checkpoint", "0")[-9:])

    def forgot(self, run):
        return BEST not in (r["batches"] for r in read_metrics(self.folder(run) / "metrics.jsonl"))


TestFolders = Folders.TestCase
TestFolders.settings = settings(
    max_examples=8,
    stateful_step_count=10,
    phases=[Phase.generate],
)
