"""What is logged is kept once, whatever the ranks, the pieces and the resumes."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.data import TensorDataset

import harness
from harness.collectives import SingleProcess
from harness.runs.metrics import read_media
from tests.caching import once
from tests.jobs import run_job
from tests.script.scripts import Parts
from tests.script.support import Killed, launch, run_script
from tests.training.trials import settings, until

NUMBERS = torch.arange(13)  # in batches of 6, 6 and 1
CLASSES, GUESSES = NUMBERS % 3, NUMBERS // 2 % 3
EVERY_EPOCH = {"min_validation_period": {"batches": 3}, "scheduling_unit": 2}


def confusion(numbers):
    return torch.bincount(3 * CLASSES[numbers] + GUESSES[numbers], minlength=9).view(3, 3)


def kept(folder):
    """Each text, and each image's first pixel. No file is left over."""
    found = {}
    for media in read_media(folder / "metrics.jsonl"):
        key = media.name, media.batches
        assert key not in found
        path = media.path(folder)
        found[key] = path.read_text() if media.type == "text" else Image.open(path).getpixel((0, 0))
    assert len(list(folder.glob("media/*"))) == len(found)
    events = EventAccumulator(str(folder / "tensorboard"), {"images": 0, "tensors": 0}).Reload()
    shown = [(tag, e.step) for tag in events.Tags()["images"] for e in events.Images(tag)]
    shown += [(tag, e.step) for tag in events.Tags()["tensors"] for e in events.Tensors(tag)]
    assert sorted(each for each in shown if "confusion" not in each[0]) == sorted(found)
    return found


class Quiet(harness.Trial, harness.Callback):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, 1))
        self.optimizer = context.build_optimizer("main", self.model)

    def build_callbacks(self):
        return {"self": self}

    def build_training_data_loader(self):
        return harness.DataLoader(TensorDataset(NUMBERS), self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.model(batch[0][:, None] / 13).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        return {"loss": batch[0].double().mean()}


class Logs(Quiet):
    def __init__(self, context):
        super().__init__(context)
        context.log_text("built", "once")

    def on_training_start(self):
        self.context.log_text("started", "once")

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.log_image("first", batch[0][:1, None].byte())
        return super().train_batch(batch, epoch_idx, batch_idx)

    def evaluate_batch(self, batch, batch_idx):
        (numbers,) = batch
        if len(large := numbers[(numbers > 2) & (numbers < 6)]):
            self.context.log_text("first large", f"{large[0]}")
        for number in numbers[numbers % 5 == 0].tolist():
            self.context.log_text(f"sample {number}", f"{number}")
        return super().evaluate_batch(batch, batch_idx)

    def on_validation_end(self, metrics):
        if self.context.distributed.rank == self.context.distributed.size - 1:
            self.context.log_text("verdict", f"{metrics['loss']:.1f}")

    def on_trial_shutdown(self):
        self.context.log_text("ended", "once")


LOGGED = {
    ("training/built", 0): "once",
    ("training/started", 0): "once",
    **{("training/first", batch): batch % 3 * 6 for batch in range(6)},
    **{("validation/first large", step): "3" for step in (3, 6)},
    **{(f"validation/sample {n}", step): f"{n}" for n in (0, 5, 10) for step in (3, 6)},
    **{("validation/verdict", step): "6.0" for step in (3, 6)},
    ("training/ended", 6): "once",
}


class Arrays(Quiet):
    def evaluate_batch(self, batch, batch_idx):
        (numbers,) = batch
        return {
            "loss": numbers.double(),
            "confusion": confusion(numbers),
            "confusion in halves": confusion(numbers).double() / 2 + confusion(numbers).T / 2,
            "by sample": numbers[:, None].expand(-1, 5),
            "time first": numbers.expand(5, -1),
            "by token": numbers.repeat_interleave(4)[:, None].expand(-1, 7),
            "error by pixel": numbers.view(-1, 1, 1, 1).expand(-1, 3, 8, 8),
        }

    def evaluation_reducer(self):
        return dict.fromkeys(["confusion", "confusion in halves"], harness.Reducer.SUM)


class FullBatches(Quiet):
    """Every share has one size, so each array has a fixed shape, and on some ranks a square one."""

    def build_validation_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return {"full": harness.DataLoader(TensorDataset(NUMBERS[:12]), size)}

    def evaluate_batch(self, batch, batch_idx):
        (numbers,) = batch
        by_token = numbers.repeat_interleave(2)[:, None].expand(-1, 6)
        self.context.log_image("first", numbers[:1, None].byte())
        return {
            "loss": numbers[:, None].expand(-1, 3),
            "mean": by_token,
            "sum": by_token,
            "gram": torch.eye(4) * numbers.double().mean(),
            "confusion": confusion(numbers),
        }

    def evaluation_reducer(self):
        return dict.fromkeys(["sum", "confusion"], harness.Reducer.SUM)


def script(kill_at, context):
    parts = Parts(context)
    context.log_text("before", "the loop")
    for epoch in context.epochs(2):
        context.log_text("epoch", f"{epoch}")
        for batch in context.batches(parts.loader):
            if context.current_train_batch() == kill_at:
                raise Killed
            parts.train(batch)
            context.log_image("batch", np.uint8([[context.current_train_batch()]]))
        parts.validate()
    context.log_text("after", "the loop")


def in_one_folder(run, starts, collectives):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(collectives.broadcast_object(scratch))
        result = [run(collectives, *start, folder) for start in starts][-1]
        return None if collectives.rank else (kept(folder), result)


def trials(*starts):
    return partial(in_one_folder, run_job, starts)


def scripts(*scripts):
    config = {"min_checkpoint_period": {"batches": 3}}
    return partial(in_one_folder, run_script, [(each, config) for each in scripts])


def only_logs(context):
    context.log_text("note", "no loop")


PLAIN = settings(6, **EVERY_EPOCH)
IN_PIECES = settings(6, optimizations={"micro_batch_size": 2}, **EVERY_EPOCH)
WORKS = {
    "plain": trials((Logs, PLAIN)),
    "pieces": trials((Logs, IN_PIECES)),
    "resumed": trials(*(until(stop, Logs, PLAIN, None)[:2] for stop in (1, 4)), (Logs, PLAIN)),
    "resumed at its end": trials((Logs, PLAIN), (Logs, PLAIN)),
    "arrays": trials((Arrays, PLAIN)),
    "arrays in pieces": trials((Arrays, IN_PIECES)),
    "full batches": trials((FullBatches, PLAIN)),
    "full batches in pieces": trials((FullBatches, IN_PIECES)),
    "script": scripts(partial(script, None)),
    "resumed script": scripts(*(partial(script, at) for at in (2, 5, 7, None, None))),
    "no loop": scripts(only_logs),
}


@once
def results(ranks, backend):
    if ranks == 1:
        return {name: work(SingleProcess()) for name, work in WORKS.items()}
    return {name: by_rank[0] for name, by_rank in launch(WORKS, ranks, backend).items()}


on_any_ranks = pytest.mark.parametrize(
    ("ranks", "backend"),
    [(1, "torch"), (2, "torch"), (3, "horovod")],
)


@on_any_ranks
@pytest.mark.parametrize("name", ["plain", "pieces", "resumed", "resumed at its end"])
def test_a_trial_keeps_the_same_on_any_ranks(name, ranks, backend):
    found, result = results(ranks, backend)[name]
    starts = (2, 4) if name == "resumed" else ()  # The hook is called at each.
    assert found == LOGGED | {("training/started", step): "once" for step in starts}
    assert result.notices == []
    assert {row["kind"] for row in result.rows} == {"training", "validation"}


@on_any_ranks
@pytest.mark.parametrize("name", ["script", "resumed script"])
def test_so_does_a_script(name, ranks, backend):
    found, result = results(ranks, backend)[name]
    assert found == {
        ("training/before", 0): "the loop",
        ("training/epoch", 0): "0",
        ("training/epoch", 4): "1",
        **{("training/batch", batch): batch for batch in range(8)},
        ("training/after", 8): "the loop",
    }
    assert result.notices == []


@on_any_ranks
def test_a_script_needs_no_loop(ranks, backend):
    assert results(ranks, backend)["no loop"][0] == {("training/note", 0): "no loop"}


@on_any_ranks
@pytest.mark.parametrize("name", ["arrays", "arrays in pieces"])
def test_a_confusion_matrix_keeps_its_cells_and_other_values_are_averaged(name, ranks, backend):
    _, result = results(ranks, backend)[name]
    metrics, whole = result.rows[-1]["metrics"], confusion(NUMBERS)
    assert metrics.pop("confusion") == whole.tolist()
    assert metrics.pop("confusion in halves") == ((whole + whole.T) / 2).tolist()
    assert metrics == pytest.approx(dict.fromkeys(metrics, 6.0))
    assert result.notices == []


@on_any_ranks
@pytest.mark.parametrize("name", ["full batches", "full batches in pieces"])
def test_no_shape_decides_a_result(name, ranks, backend):
    found, result = results(ranks, backend)[name]
    metrics, by_token = result.rows[-1]["metrics"], np.arange(12.0).repeat(12)
    assert metrics.pop("full/confusion") == confusion(NUMBERS[:12]).tolist()
    means = dict.fromkeys(["loss", "full/loss", "full/mean"], by_token.mean())
    assert metrics == pytest.approx(means | {"full/sum": by_token.sum(), "full/gram": 5.5 / 4})
    assert found == {("validation/full/first", step): 0 for step in (3, 6)}
    assert sum("wrap_reducer(sum, 'gram')" in notice for notice in result.notices) == 1


def returning(metrics, folder=None, reducer=harness.Reducer.AVG, in_training=False):
    """Notices and metrics, from two full batches."""

    class Returns(Quiet):
        def build_validation_data_loader(self):
            return harness.DataLoader(TensorDataset(NUMBERS[:12]), 6)

        def train_batch(self, *arguments):
            return super().train_batch(*arguments) | (metrics if in_training else {})

        def evaluate_batch(self, batch):
            return {"loss": 0.0} | ({} if in_training else metrics)

        def evaluation_reducer(self):
            return reducer

    result = run_job(SingleProcess(), Returns, settings(1), folder)
    return result.notices, result.outcome.metrics


@pytest.mark.parametrize("in_training", [False, True])
@pytest.mark.parametrize(
    "metrics",
    [
        {"seen": Image.new("L", (8, 8), 77)},
        {"seen": torch.zeros(3, 16, 16)},
        {"seen": np.zeros((16, 16, 3), np.uint8)},
        {"generated": torch.zeros(6, 1, 16, 16)},
        {"reconstruction": torch.zeros(6, 16, 16)},
    ],
)
def test_a_returned_picture_is_pointed_to_log_image(metrics, in_training):
    (notice,), _ = returning(metrics, in_training=in_training)
    assert f"`context.log_image({next(iter(metrics))!r}, image)`" in notice


def test_a_confusion_matrix_as_wide_as_the_batch_is_known_by_its_total(tmp_path):
    notices, metrics = returning({"m": torch.eye(6)}, tmp_path, harness.Reducer.SUM)
    assert (notices, metrics["m"].tolist()) == ([], (2 * np.eye(6)).tolist())
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("validation/m")
    assert make_ndarray(event.tensor_proto)[0].tolist() == [b"2", *[b"0"] * 5]


@pytest.mark.parametrize("shape", [(6, 6), (3, 3), (4, 5)])
@pytest.mark.parametrize("reducer", list(harness.Reducer))
def test_another_matrix_is_reduced_to_a_number_and_told(shape, reducer):
    (notice,), metrics = returning({"m": torch.ones(shape)}, reducer=reducer)
    assert "`context.wrap_reducer(sum, 'm')`" in notice
    assert metrics["m"] == (2 * np.prod(shape) if reducer is harness.Reducer.SUM else 1)


@pytest.mark.parametrize("shape", [(4, 4), (3, 16, 16)])
def test_an_array_that_is_flattened_gives_the_same_without_a_notice(shape):
    array = torch.rand(shape)
    assert returning({"m": array.flatten()}) == ([], returning({"m": array})[1])


def test_the_remedy_keeps_a_matrix_of_any_shape():
    class Reduces(Quiet):
        def __init__(self, context):
            super().__init__(context)
            self.m = context.wrap_reducer(sum, "m")

        def evaluate_batch(self, batch, batch_idx):
            self.m.update(torch.ones(4, 5))
            return {"loss": 0.0}

    assert (
        run_job(SingleProcess(), Reduces, settings(1)).outcome.metrics["m"].tolist()
        == [[3] * 5] * 4
    )


def test_names_are_never_paths_and_text_stays_text(tmp_path):
    names = [
        "../../up",
        f"{tmp_path}/absolute",
        "a/b",
        "a-b",
        "A-B",
        ".",
        "\0\n",
        "\udc80",
        "猫" * 200,
    ]
    text = "<b>bold</b>\n\n# *no* ![markup](x)\n<script>1</script>"

    def logs(context):
        for name in names:
            context.log_text(name, text)

    run_script(SingleProcess(), logs, folder=(folder := tmp_path / "a" / "run"))
    assert list(kept(folder).values()) == [text] * len(names)
    assert {path.parent for path in tmp_path.rglob("*.txt")} == {folder / "media"}
    (event,) = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors("training/a/b")
    html = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
    assert html == f"<pre><code>{text.replace('<', '&lt;').replace('>', '&gt;')}\n</code></pre>"


def test_what_a_script_logs_in_a_test_is_apart_from_its_validation(tmp_path):
    def logs(context):
        def evaluate(batch):
            context.log_text("seen", f"{batch[0]}")
            return {"loss": 0.0}

        for first, on in enumerate(["validation", "test"]):
            loader = torch.utils.data.DataLoader(NUMBERS[first:], len(NUMBERS))
            context.validate({"all": loader}, evaluate, on=on)

    config = {"searcher": {"metric": "all/loss"}}
    assert run_script(SingleProcess(), logs, config, tmp_path).notices == []
    assert kept(tmp_path) == {("validation/all/seen", 0): "0", ("test/all/seen", 0): "1"}


def test_a_name_that_is_logged_twice_is_told_once(tmp_path):
    def logs(context):
        for text in "abc":
            context.log_text("letter", text)

    (notice,) = run_script(SingleProcess(), logs, folder=tmp_path).notices
    assert notice.startswith("test_logging.py:") and "only the first is kept" in notice
    assert kept(tmp_path) == {("training/letter", 0): "a"}


def test_an_optimizer_that_repeats_the_batch_logs_it_once(tmp_path):
    sam = {"main": {"recipe": "torch.SGD", "args": {"lr": 0.1}, "wrappers": ["sam"]}}
    assert run_job(SingleProcess(), Logs, PLAIN | {"optimizers": sam}, tmp_path).notices == []
    assert kept(tmp_path) == LOGGED


def test_too_much_between_two_reports_is_told_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.training.media._MOST_WAITING_BYTES", 50)

    class Draws(Quiet):
        def train_batch(self, batch, *indices):
            self.context.log_image("batch", batch[0][None])
            return super().train_batch(batch, *indices)

    (notice,) = run_job(SingleProcess(), Draws, settings(3), tmp_path / "a").notices
    assert "lower `scheduling_unit`" in notice
    result = run_job(SingleProcess(), Draws, settings(3, scheduling_unit=1), tmp_path / "b")
    assert (result.notices, len(kept(tmp_path / "a")), len(kept(tmp_path / "b"))) == ([], 1, 3)


def test_evaluating_a_checkpoint_leaves_the_run_as_it_is_and_says_so(tmp_path):
    run_job(SingleProcess(), Logs, PLAIN, tmp_path)
    with pytest.warns(UserWarning, match="only a run that trains keeps"):
        harness.evaluate(tmp_path, trial=Logs)
    assert kept(tmp_path) == LOGGED


def test_a_failure_keeps_what_led_to_it_and_a_resume_spares_the_trials_own_files(tmp_path):
    run_job(SingleProcess(), *until(1, Logs, PLAIN, tmp_path))
    assert kept(tmp_path)["training/first", 1] == 6
    (own := tmp_path / "media" / "mine.png").touch()
    run_job(SingleProcess(), Logs, PLAIN, tmp_path)
    assert own.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, "text"), "takes a name first, but got a int"),
        (("", "text"), "1 to 200 characters"),
        (("name", ["text"]), "takes a string"),
        (("name", "x" * 100_001), "the limit is 100,000"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_script(SingleProcess(), lambda context: context.log_text(*arguments))
