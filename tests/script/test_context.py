"""What a script is given, refused and told."""

import copy
import math
import sys
import time
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import harness
from harness.collectives import SingleProcess
from harness.training.data.batches import mark_last
from tests.caching import once
from tests.exactness import serial
from tests.exactness.patterns import Plain, SamAsClosure, mlp
from tests.script.scripts import DATA, Parts
from tests.script.support import Killed, launch, run_in_turn, run_script

EVERY_BATCH = {"min_checkpoint_period": {"batches": 1}}
WINDOWS_OF_3 = {"optimizations": {"aggregation_frequency": 3}}
COSINE = {
    "optimizers": {"main": {"recipe": "torch.SGD", "args": {"lr": 0.1}, "schedule": "cosine"}}
}


def alone(script, config=()):
    return run_script(SingleProcess(), script, config)


def in_turn(*starts):
    return run_in_turn(SingleProcess(), *starts)


def plain(epochs, context, kill_at=None):
    parts = Parts(context)
    for _ in context.epochs(epochs):
        for batch in context.batches(parts.loader):
            if context.current_train_batch() == kill_at:
                raise Killed
            parts.train(batch)
        parts.validate()
    return parts.weights()


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def serial_weights(batches, frequency=3, pattern=Plain):
    return serial.train(pattern, frequency, samples=15, batch_size=4, batches=batches)


# Lengths and endings


def test_the_last_window_is_stepped_before_the_loop_ends():
    torch.testing.assert_close(alone(partial(plain, 2), WINDOWS_OF_3).found, serial_weights(8))


@pytest.mark.parametrize("is_trained_on", [False, True])
def test_break_steps_on_the_open_window_and_gives_torch_back(is_trained_on):
    def script(context):
        parts = Parts(context)
        for _ in context.epochs(2):
            for batch in context.batches(parts.loader):
                if context.current_train_batch() == 5 and not is_trained_on:
                    break
                parts.train(batch)
                if context.current_train_batch() == 4 and is_trained_on:
                    break
            assert not torch.is_autocast_enabled("cpu")
        return parts.weights()

    ran = alone(script, {"optimizations": {"aggregation_frequency": 3, "precision": "bf16"}})
    assert ran.outcome.batches == 5
    torch.testing.assert_close(ran.found, serial_weights(5))


@pytest.mark.parametrize("best_epoch", [0, 1])
def test_the_step_that_a_break_puts_off_spares_weights_that_were_loaded_since(best_epoch):
    def script(context):
        parts, seen = Parts(context), []
        for epoch in context.epochs(9):
            parts.train_epoch()
            seen.append(copy.deepcopy(parts.model.state_dict()))
            if epoch == 1:
                break
        parts.model.load_state_dict(seen[best_epoch])
        parts.validate()
        return parts.weights(), list(seen[best_epoch].values())

    assert_same_bits(*alone(script, WINDOWS_OF_3).found)


def test_a_validation_after_a_break_has_the_last_window_though_one_came_just_before():
    def script(context):
        parts = Parts(context)
        for _ in context.epochs(1):
            for batch in context.batches(parts.loader):
                parts.train(batch)
                parts.validate()
                break
            parts.validate()
            return parts.weights()

    torch.testing.assert_close(alone(script, WINDOWS_OF_3).found, serial_weights(1))


def test_a_break_is_noticed_under_a_progress_bar_that_is_kept():
    def script(context):
        parts, bar = Parts(context), tqdm(context.epochs(9), file=sys.stdout)
        for _ in bar:
            parts.train_epoch()
            break
        parts.validate()
        return parts.weights(), bar.total

    ran = alone(script, WINDOWS_OF_3)
    torch.testing.assert_close(ran.found, (serial_weights(4), 9))
    assert ran.notices == []


@pytest.mark.parametrize(
    ("length", "batches"), [({"batches": 5}, 5), ({"epochs": 2}, 8), ({"records": 24}, 6)]
)
def test_the_experiments_length_ends_the_loop(length, batches):
    config = WINDOWS_OF_3 | {"searcher": {"max_length": length}}
    first, again = in_turn(*[(partial(plain, 9), config)] * 2)
    assert (first.outcome.state, first.outcome.batches) == ("completed", batches)
    torch.testing.assert_close(first.found, serial_weights(batches))
    assert_same_bits(again.found, first.found)


def test_a_script_that_never_ends_is_ended():
    def script(context):
        parts = Parts(context)
        while True:
            parts.train_epoch()

    assert alone(script, {"searcher": {"max_length": {"batches": 6}}}).outcome.batches == 6


def test_early_stopping_ends_the_loop_for_good():
    searcher = {"smaller_is_better": False, "early_stopping": {"patience": 1}}
    first, again = in_turn(*[(partial(plain, 9), {"searcher": searcher})] * 2)
    assert first.outcome.state == again.outcome.state == "stopped"
    assert first.outcome.batches == again.outcome.batches < 36
    assert_same_bits(again.found, first.found)


def test_more_epochs_go_on_from_a_finished_run():
    def script(epochs, context):
        parts = Parts(context)
        loader = DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(3))
        for epoch in context.epochs(epochs):
            parts.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)
            parts.train_epoch(loader)
        return parts.weights()

    _, longer = in_turn((partial(script, 2), {}), (partial(script, 4), {}))
    assert (longer.initial_batch, longer.notices) == (8, [])
    assert_same_bits(longer.found, alone(partial(script, 4)).found)


def test_more_epochs_do_not_go_on_from_weights_that_were_changed_after_the_loop():
    def script(epochs, context):
        trained = plain(epochs, context)
        context.models[0][0].weight.data.zero_()
        context.validate(DataLoader(DATA, 4), lambda _: {"test_loss": 1.0})
        return trained

    *_, longer = in_turn(*[(partial(script, epochs), {}) for epochs in (1, 1, 2)])
    assert_same_bits(longer.found, alone(partial(plain, 2)).found)


def test_a_validation_among_the_batches_is_not_taken_for_a_later_one_on_resuming():
    def script(context, is_killed=False):
        parts = Parts(context)
        for _ in context.epochs(1):
            for batch in context.batches(parts.loader):
                parts.train(batch)
                parts.validate()
            between = context.validate(parts.loader, lambda _: {"between": 7})
            for batch in context.batches(parts.loader):
                if is_killed:
                    raise Killed
                parts.train(batch)
        return between

    _, resumed = in_turn((partial(script, is_killed=True), {}), (script, {}))
    assert (resumed.initial_batch, resumed.found) == (4, {"between": 7})


def test_an_exception_passes_unchanged_and_leaves_torch_as_it_was():
    def script(context):
        for _ in context.batches(Parts(context).loader):
            raise KeyError("mine")

    before = torch.autograd._engine_run_backward
    with pytest.raises(KeyError, match="mine"):
        alone(script, {"optimizations": {"precision": "bf16"}})
    assert torch.autograd._engine_run_backward is before
    assert not torch.is_autocast_enabled("cpu")


def test_the_best_checkpoint_has_the_weights_that_were_validated(tmp_path):
    def script(context):
        parts, seen = Parts(context), []
        for _ in context.epochs(3):
            parts.train_epoch()
            context.validate(parts.loader, lambda _: {"loss": abs(len(seen) - 1.0)})
            context.validate(parts.loader, lambda _: {"test_loss": -1.0})
            seen.append(parts.weights())
        return seen

    ran = run_script(SingleProcess(), script, folder=tmp_path)
    [stored] = harness.runs.open_checkpoint(tmp_path, best=True).load("models")
    assert_same_bits(list(stored.values()), ran.found[1])
    assert (ran.outcome.metrics, ran.notices) == ({"loss": 1.0, "test_loss": -1.0}, [])


def test_initial_weights_are_there_for_a_validation_before_the_loop(tmp_path):
    trained = run_script(SingleProcess(), partial(plain, 1), folder=tmp_path)
    ran = alone(lambda context: Parts(context).validate(), {"initial_weights": str(tmp_path)})
    assert (ran.found, ran.notices) == (trained.outcome.metrics["loss"], [])


# Schedules


def scheduled(context, kill_at=None):
    model, rates = context.wrap_model(mlp()), {}
    optimizer = context.build_optimizer("main", model)
    loader = DataLoader(DATA, 4)
    assert context.count_steps(loader, epochs=2) == 8
    for _ in context.epochs(2):
        for x, _ in context.batches(loader):
            if context.current_train_batch() == kill_at:
                raise Killed
            rates[context.current_train_batch()] = optimizer.param_groups[0]["lr"]
            model(x).mean().backward()
            context.step_optimizer(optimizer)
    return rates


def test_a_schedule_spans_the_scripts_loop_as_it_would_the_experiments_length():
    stated = alone(scheduled, COSINE | {"searcher": {"max_length": {"batches": 8}}}).found
    assert alone(scheduled, COSINE).found == stated
    assert stated[7] < stated[4] < stated[0] == 0.1
    config = COSINE | EVERY_BATCH
    _, resumed = in_turn((partial(scheduled, kill_at=6), config), (scheduled, config))
    assert resumed.found == {6: stated[6], 7: stated[7]}


# Metrics and callbacks


def test_log_averages_in_a_batch_and_writes_a_row_outside():
    def script(context):
        context.log(size=7)
        parts = Parts(context)
        for batch in tqdm(context.batches(parts.loader), file=sys.stdout):
            parts.train(batch)
            context.log({"samples": len(batch[0])})
        assert context.batches(parts.loader).dataset is DATA
        return len(context.batches(parts.loader))

    ran = alone(script)
    assert ran.found == 4
    assert ran.rows[0] == {"kind": "training", "batches": 0, "size": 7}
    assert ran.rows[1]["samples"] == pytest.approx((3 * 4 * 4 + 3 * 3) / 15)


@pytest.mark.parametrize(
    ("evaluate", "expected"),
    [
        (lambda batch, k=5: {"loss": k}, 5),
        (partial(lambda batch, k: {"loss": k}, k=5), 5),
        (lambda batch, index: {"loss": index}, 1),
        (lambda batch, batch_idx=9: {"loss": batch_idx}, 1),
    ],
)
def test_validate_gives_the_index_only_to_a_function_that_asks_for_it(evaluate, expected):
    ran = alone(lambda context: context.validate(DataLoader(DATA, 5), evaluate))
    assert ran.found == {"loss": expected}


def test_a_tracked_callback_hears_of_real_steps():
    class Counter(harness.Callback):
        steps = 0

        def on_optimizer_step_end(self, optimizer):
            self.steps += 1

    def script(context, kill_at=None):
        context.track(counter=(counter := Counter()))
        plain(2, context, kill_at)
        return counter.steps

    config = WINDOWS_OF_3 | EVERY_BATCH
    assert in_turn((partial(script, kill_at=5), config), (script, config))[1].found == 3


# What is told


def forgetful(context, kill_at=None):
    parts, step = Parts(context), 0
    scheduler = ExponentialLR(parts.optimizer, 0.5)
    parts.train_epoch()
    teacher = copy.deepcopy(parts.model)
    for _ in context.epochs(2):
        for batch in context.batches(parts.loader):
            if context.current_train_batch() == kill_at:
                raise Killed
            parts.train((batch[0], -teacher(batch[0]).detach()))
            scheduler.step()
            step += 1


def test_state_that_was_not_tracked_is_named():
    first, second = in_turn((partial(forgetful, kill_at=9), {}), (forgetful, {}))
    [notice] = first.notices
    assert notice.startswith("`scheduler` changes during training")
    assert notice.endswith("Add `context.track(scheduler=scheduler)`.")
    assert [text.partition(" at the checkpoint")[0] for text in second.notices] == [
        "`scheduler` is not as it was",
        "`teacher` is not as it was",
        "`step` was 4",
    ]


def test_an_index_that_starts_again_in_mid_epoch_is_named():
    def script(context, kill_at=None):
        parts = Parts(context)
        for index, batch in enumerate(context.batches(parts.loader)):
            if index == kill_at:
                raise Killed
            parts.train(batch)

    _, resumed = in_turn((partial(script, kill_at=3), EVERY_BATCH), (script, EVERY_BATCH))
    assert resumed.notices[0].startswith("`index` was 2 at the checkpoint, and starts again now")


@pytest.mark.parametrize("first", [math.inf, None, torch.tensor(math.inf)])
def test_a_best_loss_that_resuming_loses_is_named_and_a_clock_is_not(first):
    def script(context, kill_at=None):
        parts, best = Parts(context), first
        for _ in context.epochs(2):
            started = time.time()
            for batch in context.batches(parts.loader):
                if context.current_train_batch() == kill_at:
                    raise Killed
                parts.train(batch)
            best = 0.25
        return best, started

    [notice] = in_turn((partial(script, kill_at=5), {}), (script, {}))[1].notices
    assert notice.startswith(f"`best` was 0.25 at the checkpoint, and is {first} now. If")


def test_a_counter_that_is_lost_after_a_loop_is_named_only_if_training_goes_on():
    def script(epochs, context):
        parts, step = Parts(context), 0
        for _ in range(epochs):
            for batch in context.batches(parts.loader):
                parts.train(batch)
                step += 1

    _, again, longer = in_turn(*[(partial(script, epochs), {}) for epochs in (1, 1, 2)])
    assert again.notices == []
    assert longer.notices[0].startswith("`step` was 4 at the checkpoint, and is 0 now")


def ends_with_a_break(context):
    parts = Parts(context)
    for batch in context.batches(parts.loader):
        parts.train(batch)
        break


def second_loop_of_a_schedule(context):
    scheduled(context)
    for x, _ in context.batches(DataLoader(DATA, 4)):
        context.models[0](x).mean().backward()
        context.step_optimizer(context.optimizers[0])


def reads_ahead(context):
    parts = Parts(context)
    for batch, _ in mark_last(context.batches(parts.loader)):
        parts.train(batch)


def prunes_after_validating(context):
    parts = Parts(context)
    for _ in context.epochs(2):
        parts.train_epoch()
        parts.validate()
        parts.model[0].weight.data[0] = 0


@pytest.mark.parametrize(
    ("script", "config", "words"),
    [
        (ends_with_a_break, WINDOWS_OF_3, "saw the weights without that step"),
        (reads_ahead, {}, "steps optimizer 'optimizer_0' outside the body"),
        (prunes_after_validating, {}, "does not count as the best"),
        (lambda context: list(context.batches(Parts(context).loader)), {}, "nothing was trained"),
        (partial(plain, 1), {"searcher": {"max_length": {"epochs": 2}}}, "ended before searcher"),
        (partial(plain, 1), {"searcher": {"metric": "error"}}, "has given only loss"),
        (partial(plain, 1), {"min_validation_period": {"batches": 2}}, "has no effect"),
        (lambda context: Parts(context).train(DATA[:4]), {}, "took no batch"),
        (second_loop_of_a_schedule, COSINE, "spans only the loop that it first trained in"),
    ],
)
def test_tells_once(script, config, words):
    [notice] = alone(script, config).notices
    assert words in notice


# What is refused


def sam(context, with_closure=False):
    model = context.wrap_model(mlp())
    optimizer = context.build_optimizer("main", model)
    for x, y in context.batches(DataLoader(DATA, 4)):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
            return loss

        closure()
        context.step_optimizer(optimizer, closure=closure if with_closure else None)
    return [p.detach() for p in model.parameters()]


def test_sam_needs_a_closure_and_works_with_one():
    arguments = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.05}
    main = {"recipe": "torch.SGD", "args": arguments, "wrappers": [{"sam": {"rho": 0.05}}]}
    config = WINDOWS_OF_3 | {"optimizers": {"main": main}}
    assert "step_optimizer(optimizer, closure=...)" in alone(sam, config)
    found = alone(partial(sam, with_closure=True), config).found
    torch.testing.assert_close(found, serial_weights(4, pattern=SamAsClosure))


def validates_first(context):
    parts = Parts(context)
    for batch in context.batches(parts.loader):
        parts.validate()
        parts.train(batch)


def nested_batches(context):
    parts = Parts(context)
    for _ in context.batches(parts.loader):
        parts.train_epoch()


def nested_epochs(context):
    Parts(context)
    for _ in context.epochs(2):
        list(context.epochs(2))


def second_init(context):
    with harness.init():
        pass


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (validates_first, "Validate at the end of the loop's body"),
        (nested_batches, "inside another loop over it"),
        (nested_epochs, "began inside this one"),
        (second_init, "called twice"),
        (lambda context: context.epochs(), "give `context.epochs` a number"),
        (lambda context: context.track(step=0), "state = {'step': 0}"),
        (lambda context: context.count_steps(DataLoader(DATA)), "epochs=10"),
        (lambda context: list(context.batches(DataLoader(DATA))), "no optimizer is wrapped"),
        (lambda context: Parts(context).train_epoch(DATA), "expected a data loader"),
        (lambda context: Parts(context).train_epoch(iter([])), "has no batch 0"),
    ],
)
def test_refuses(script, words):
    assert words in alone(script)


def test_a_script_that_no_longer_reaches_its_checkpoint_is_refused():
    _, shorter = in_turn((partial(plain, 3, kill_at=9), {}), (partial(plain, 1), {}))
    assert "taken in epoch 2 of the script's loop number 1" in shorter


def test_an_optimizer_from_a_skipped_epoch_must_be_made_again():
    def script(is_due, context, kill_at=None):
        parts = Parts(context)
        for epoch in context.epochs(3):
            if is_due(epoch, len(context.optimizers)):
                parts.optimizer = context.wrap_optimizer(torch.optim.Adam(parts.model.parameters()))
            for batch in context.batches(parts.loader):
                if context.current_train_batch() == kill_at:
                    raise Killed
                parts.train(batch)
        return parts.weights()

    once = partial(script, lambda epoch, _: epoch == 1)
    mended = partial(script, lambda epoch, made: epoch >= 1 and made == 1)
    _, refused, resumed = in_turn((partial(once, kill_at=9), {}), (once, {}), (mended, {}))
    assert "'optimizer_1' is missing" in refused
    assert_same_bits(resumed.found, alone(once).found)


# Several ranks


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[index] for index in range(len(DATA)))


LOADERS = {
    "torch's": lambda context: DataLoader(DATA, 5),
    "ours": lambda context: harness.DataLoader(DATA, 5),
    "per slot": lambda context: DataLoader(DATA, context.get_per_slot_batch_size()),
    "stream": lambda context: DataLoader(Stream(), 5),
    "batch sampler": lambda context: DataLoader(
        DATA, batch_sampler=torch.utils.data.BatchSampler(range(15), 5, False)
    ),
}


def with_loader(make, context):
    parts = Parts(context)
    parts.train_epoch(loader := make(context))
    if not isinstance(loader.dataset, Stream):
        assert context.count_steps(loader, epochs=2) == 2 * len(context.batches(loader)) == 6
    return parts.weights()


def with_a_bar_inside(context):
    parts = Parts(context)
    parts.train_epoch(tqdm(parts.loader, disable=True))


def interrupted_on_rank_1(context):
    parts = Parts(context)
    for _ in context.epochs(2):
        for batch in context.batches(parts.loader):
            parts.train(batch)
            if context.distributed.rank and context.current_train_batch() == 0:
                context._run.collectives.heartbeat.request_stop()
    return "went on"


@once
def on_two_ranks():
    config = {"hyperparameters": {"global_batch_size": 5}}
    works = {
        name: partial(run_script, script=partial(with_loader, make), config=config)
        for name, make in LOADERS.items()
    }
    works["bar"] = partial(run_script, script=with_a_bar_inside)
    # Last, since a signal stays.
    works["signal"] = partial(run_script, script=interrupted_on_rank_1)
    return launch(works, 2, "torch")


@pytest.mark.parametrize("name", LOADERS)
def test_a_loaders_batch_size_is_the_global_one(name):
    expected = serial.train(Plain, 1, samples=15, batch_size=5, batches=3)
    for ran in on_two_ranks()[name]:
        torch.testing.assert_close(ran.found, expected)


def test_a_progress_bar_around_the_loader_is_sent_outside():
    for refusal in on_two_ranks()["bar"]:
        assert "as in `tqdm(context.batches(loader))`" in refusal


def test_a_signal_to_one_rank_leaves_the_block_on_all_at_a_checkpoint():
    for ran in on_two_ranks()["signal"]:
        assert (ran.found, ran.outcome.state, ran.outcome.batches) == (None, "interrupted", 2)
        assert ran.outcome.checkpoint.endswith("002")
