"""What the loop does, and when."""

import itertools
import json
import random
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

import harness
from harness.collectives import SingleProcess
from harness.config import load
from harness.job import Job, Started, Validated
from harness.runs import RunFolder
from harness.training import periods
from harness.training.loop import train
from tests.jobs import ROOT, run_job, run_jobs
from tests.training.trials import Simple, batches_of, settings, train_here

MODES = harness.LRScheduler.StepMode
KEEP_ALL = {"checkpoint_storage": {"save_trial_latest": 99}}


def checkpoints(folder):
    return sorted(int(path.name[6:]) for path in (folder / "checkpoints").iterdir())


def run(folder, trial, config, observer=lambda event: None, **options):
    config = load(config, project=ROOT).config
    RunFolder(folder).create(config, ROOT, 0)
    return train(Job(config, ROOT, folder, 0, trial=trial, **options), SingleProcess(), observer)


class Scripted(Simple):
    """Its validation loss after n batches is `losses[n]`."""

    def __init__(self, losses, context):
        super().__init__(context)
        self.losses, self.batches = losses, 0

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.batches = batch_idx + 1
        super().train_batch(batch, epoch_idx, batch_idx)
        rare = {"rare": 7} if batch_idx == 1 else {}
        return {"index": batch_idx, "pair": torch.ones(2) * batch_idx, "note": "text", **rare}

    def evaluate_batch(self, batch):
        return {"loss": self.losses[self.batches]}


def test_rows_hold_means_over_samples_since_the_last_report():
    config = settings(7, scheduling_unit=4, min_validation_period={"batches": 5})
    rows = train_here(partial(Scripted, range(8)), config).rows
    assert [(row["kind"], row["batches"], row["epoch"]) for row in rows] == [
        ("training", 4, 0),
        ("training", 5, 1),
        ("validation", 5, 1),
        ("training", 7, 1),
        ("validation", 7, 1),
    ]
    first, mean = rows[0]["metrics"], (6 * (0 + 1 + 2) + 5 * 3) / 23
    assert first.pop("samples_per_second") > 0
    assert first == {"index": mean, "pair": [mean, mean], "rare": 7, "main/lr": 0.05}
    assert rows[3]["metrics"]["index"] == 5.5
    assert rows[4]["metrics"] == {"loss": 7}


@pytest.mark.parametrize(
    ("period", "due"),
    [
        ({"batches": 3}, [3, 6, 9, 10]),
        ({"records": 30}, [5, 10]),
        ({"epochs": 1}, [4, 8, 10]),
        ({"batches": 0}, [10]),
    ],
)
def test_periods_count_from_the_start(tmp_path, period, due):
    both = dict.fromkeys(["min_validation_period", "min_checkpoint_period"], period)
    result = train_here(
        Simple, settings(10, checkpoint_policy="none", **both, **KEEP_ALL), tmp_path
    )
    assert batches_of("validation", result) == checkpoints(tmp_path) == due


def test_a_period_in_minutes_leaves_out_the_time_spent_validating(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(periods, "time", clock)

    class Slow(Simple):
        def loss(self, batch):
            clock.now += 30 if self.model.training else 1000
            return super().loss(batch)

    result = train_here(Slow, settings(10, min_validation_period={"minutes": 1}))
    assert batches_of("validation", result) == [3, 6, 9, 10]


@pytest.mark.parametrize(("length", "batches"), [({"epochs": 2}, 8), ({"records": 40}, 6)])
def test_lengths(length, batches):
    assert train_here(Simple, settings(searcher={"max_length": length})).outcome.batches == batches


@pytest.mark.parametrize(
    ("policy", "smaller_is_better", "saved", "best"),
    [
        ("best", True, [0, 2, 5], 2),
        ("best", False, [0, 1, 5], 1),
        ("all", True, [0, 1, 2, 3, 4, 5], 2),
        ("none", True, [5], 5),
    ],
)
def test_checkpoint_policies(tmp_path, policy, smaller_is_better, saved, best):
    config = settings(
        5,
        searcher={"smaller_is_better": smaller_is_better},
        min_validation_period={"batches": 1},
        perform_initial_validation=True,
        checkpoint_policy=policy,
        **KEEP_ALL,
    )
    result = train_here(partial(Scripted, [4, 8, 2, 2, float("nan"), 3]), config, tmp_path)
    assert checkpoints(tmp_path) == saved
    assert result.outcome.best_checkpoint.endswith(f"{best:09d}")


def test_validation_waits_for_closures_so_that_the_best_weights_are_saved(tmp_path):
    config = settings(9, {"wrappers": ["sam"]}, frequency=3, min_validation_period={"batches": 4})
    result = train_here(Simple, config, tmp_path)
    assert batches_of("validation", result) == checkpoints(tmp_path) == [6, 9]


def test_early_stopping_counts_validations_without_enough_gain(tmp_path):
    trial = partial(Scripted, [None, 5, 5, 4, 3.9, 3.8, 1, 0])
    searcher = {"early_stopping": {"patience": 2, "min_delta": 0.5}}
    config = partial(settings, searcher=searcher, min_validation_period={"batches": 1})
    for _ in range(2):  # Resuming does not overrule the decision.
        outcome = train_here(trial, config(6), tmp_path).outcome
        assert (outcome.state, outcome.batches, outcome.best_metric) == ("stopped", 5, 3.8)
    outcome = train_here(trial, config(7), tmp_path).outcome
    assert (outcome.state, outcome.batches) == ("completed", 7)


def test_the_observer_can_stop_the_run(tmp_path):
    events = []

    def observer(event):
        events.append(event)
        return isinstance(event, Validated) and event.batches == 4

    outcome = run(tmp_path, Simple, settings(min_validation_period={"batches": 2}), observer)
    assert events[0] == Started("single", 1, "cpu", 0, total_batches=13, batches_per_epoch=4)
    assert (outcome.state, outcome.batches, checkpoints(tmp_path)[-1]) == ("stopped", 4, 4)


class Quitter(Simple, harness.Callback):
    """Its last rank alone asks to stop, in one place or another."""

    def __init__(self, place, context):
        super().__init__(context)
        self.place = place

    def ask(self, place):
        ranks = self.context.distributed
        is_time = place == self.place and self.context.current_train_batch() == 3
        if is_time and ranks.rank == ranks.size - 1:
            self.context.set_stop_requested(True)

    def build_callbacks(self):
        return {"self": self}

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.ask("before step")
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.ask("after step")
        return metrics

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        self.ask("report")

    def on_validation_end(self, metrics):
        self.ask("validation")


class Drawing(Simple):
    def found(self):
        return torch.rand(()).item(), random.random()


STOPS = {
    "before step": {},
    "after step": {"min_checkpoint_period": {"batches": 4}},
    "report": {"scheduling_unit": 4},
    "validation": {"min_validation_period": {"batches": 4}},
}


@cache
def on_two_ranks():
    jobs = {place: (partial(Quitter, place), settings(**rest)) for place, rest in STOPS.items()}
    jobs["minutes"] = Simple, settings(8, min_validation_period={"minutes": 1e-9})
    jobs["drawing"] = Drawing, settings(2)
    return run_jobs(jobs, 2, "torch")


@pytest.mark.parametrize("place", STOPS)
def test_one_ranks_request_stops_all_at_the_same_batch(place):
    for result in on_two_ranks()[place]:
        assert (result.outcome.state, result.outcome.batches) == ("stopped", 4)
        assert result.outcome.checkpoint.endswith("000000004")


def test_ranks_agree_on_when_minutes_are_up():
    assert batches_of("validation", on_two_ranks()["minutes"][0]) == [3, 6, 8]


def test_torch_draws_differ_between_ranks_and_pythons_do_not():
    first, second = (result.found for result in on_two_ranks()["drawing"])
    assert first[0] != second[0]
    assert first[1] == second[1]


class Stepping(Simple):
    """Notes the batches in which each of its schedulers is stepped."""

    def __init__(self, context):
        super().__init__(context)
        self.steps = {key: [] for key in itertools.product(MODES, (1, 2, 3))}
        for (mode, every), batches in self.steps.items():
            scheduler = SimpleNamespace(step=partial(self.note, batches), state_dict=dict)
            context.wrap_lr_scheduler(scheduler, mode, every)

    def note(self, batches):
        batches.append(self.context.current_train_batch())

    def found(self):
        return self.steps


def determineds_steps(mode, f, n, i, per_epoch=4):
    """How often Determined's manual has a scheduler of frequency f stepped on update batch i."""
    counted = {
        MODES.STEP_EVERY_BATCH: range(i - n + 1, i + 1),
        MODES.STEP_EVERY_OPTIMIZER_STEP: [i // n],
        MODES.STEP_EVERY_EPOCH: range(i // per_epoch, (i + n) // per_epoch),
        MODES.MANUAL_STEP: [],
    }
    return sum((each + 1) % f == 0 for each in counted[mode])


@pytest.mark.parametrize("frequency", [1, 2, 3, 4])
def test_schedulers_step_as_in_determined(frequency):
    for (mode, every), batches in train_here(
        Stepping, settings(24, frequency=frequency)
    ).found.items():
        updates = range(frequency - 1, 24, frequency)
        expected = [i for i in updates for _ in range(determineds_steps(mode, every, frequency, i))]
        assert batches == expected, (mode, every)


class Listener(harness.Callback):
    def __init__(self, heard):
        self.heard = heard


for hook in [name for name in vars(harness.Callback) if name.startswith("on_")]:
    setattr(Listener, hook, lambda self, *_, hook=hook, **__: self.heard.append(hook[3:]))


def test_callbacks_are_called_in_order(tmp_path):
    heard = []

    class Heard(Simple):
        def build_callbacks(self):
            return {"listener": Listener(heard)}

    ending = [
        *("training_workload_end", "metrics", "validation_start", "validation_epoch_start"),
        *("validation_epoch_end", "metrics", "validation_end", "checkpoint_save_start"),
        *("checkpoint_write_end", "checkpoint_upload_end", "trial_shutdown"),
    ]
    train_here(Heard, settings(3), tmp_path)
    assert heard == ["trial_startup", "training_start", "training_epoch_start", *ending]
    heard.clear()
    train_here(Heard, settings(5), tmp_path)
    start = ["trial_startup", "checkpoint_load_start", "training_start"]
    assert heard == [*start, "training_epoch_end", "training_epoch_start", *ending]
    heard.clear()
    assert "no such number" in train_here(Heard, settings(1, searcher={"metric": "f1"}))
    assert heard[-2:] == ["validation_epoch_end", "trial_shutdown"]


def test_the_context_knows_its_place():
    class Placed(Simple):
        places = []  # noqa: RUF012

        def train_batch(self, batch, epoch_idx, batch_idx):
            context = self.context
            assert (context.current_train_epoch(), context.current_train_batch()) == (
                epoch_idx,
                batch_idx,
            )
            self.places.append((epoch_idx, context.is_epoch_start(), context.is_epoch_end()))
            return super().train_batch(batch, epoch_idx, batch_idx)

    train_here(Placed, settings(6))
    assert Placed.places == [(i // 4, i % 4 == 0, i % 4 == 3) for i in range(6)]


def test_validation_leaves_no_trace_on_training():
    class Sampling(Simple):
        def make_model(self):
            return (
                super().make_model().extend([torch.nn.Dropout(0.5), torch.nn.Dropout(0.5).eval()])
            )

        def evaluate_batch(self, batch):
            return {"loss": torch.rand(())}

    config = settings(6, {"wrappers": ["ema"]}, frequency=2)
    often = train_here(Sampling, config | {"min_validation_period": {"batches": 1}})
    torch.testing.assert_close(often.found, train_here(Sampling, config).found, rtol=0, atol=0)


def test_each_validation_batch_counts_as_progress_against_the_timeout():
    collectives, marks = SingleProcess(), []

    class Watched(Simple):
        def evaluate_batch(self, batch):
            marks.append(collectives.heartbeat.read().marks)
            return super().evaluate_batch(batch)

    run_job(collectives, Watched, settings(1))
    assert len(set(marks)) == 3


def test_a_test_steps_once_and_validates_one_batch(tmp_path):
    class Counting(Simple):
        def evaluate_batch(self, batch):
            return {"loss": len(batch[0]), "steps": bool(self.optimizer.state)}

        def evaluation_reducer(self):
            return harness.Reducer.SUM

    outcome = run(tmp_path, Counting, settings(frequency=4), test=True, profile=True)
    assert (outcome.batches, outcome.metrics) == (1, {"loss": 8, "steps": 1})
    assert (tmp_path / "trace.json").exists()


def test_a_profile_changes_nothing_but_is_reported(tmp_path):
    plain = run(tmp_path / "plain", Simple, settings(10))
    profiled = run(tmp_path, Simple, settings(10), profile=True)
    assert (plain.profile, plain.metrics) == (None, profiled.metrics)
    assert all(profiled.profile[part] > 0 for part in ("data", "forward", "backward", "optimizer"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "forward" for event in events) == 5


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"train_batch": lambda *_: None}, "`train_batch` must return a dict"),
        ({"evaluate_batch": lambda self, batch: 1.0}, "`evaluate_batch` must return a dict"),
        ({"evaluate_batch": lambda self, batch: {"loss": "low"}}, "returned 'loss' as a str"),
        ({"evaluate_batch": lambda self, batch: {"error": 1}}, "no such number. It gave: error"),
        ({"evaluate_full_dataset": lambda *_: {}}, "must define one of"),
        ({"evaluation_reducer": lambda _: {"los": harness.Reducer.SUM}}, "names 'los'"),
        ({"evaluation_reducer": lambda _: "sum"}, "must return a `Reducer`"),
        ({"__init__": harness.Trial.__init__}, "has no optimizer"),
        ({"build_callbacks": lambda _: [harness.Callback()]}, "must return a dict"),
        ({"build_callbacks": lambda _: {"mine": print}}, "'mine' must be a subclass"),
        ({"state_dict": lambda _: {"pipe": print}}, "trial['pipe']"),
    ],
)
def test_a_faulty_trial_is_told_what_to_change(methods, words):
    assert words in train_here(type("Faulty", (Simple,), methods), settings(1))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizers": {"mian": {"recipe": "torch.SGD"}}}, "did you mean 'mian'"),
        ({"callbacks": {"x": {"callback": f"{__name__}:Listener"}}}, "callbacks.x.args"),
    ],
)
def test_a_file_that_does_not_fit_the_trial_names_the_key(changes, words):
    assert words in train_here(Simple, settings(1) | changes)
