"""fastai's loaders as a trial's: each rank gets its rows of the batch that fastai makes."""

from functools import partial

import pytest
import torch
from torch import nn

import harness
from tests.learner import data
from tests.learner.support import on_rank
from tests.training.trials import settings, train_here, until

pytestmark = pytest.mark.long

KINDS = {
    "vectors": data.vectors,
    "images": data.images,
    "images in workers": partial(data.images, num_workers=3),
    "table": data.table,
    "padded texts": data.padded_texts,
    "language": data.language,
    "weighted": data.weighted,
    "skipping": data.skipping,
}
CONFIG = settings(9, checkpoint_policy="none") | {
    "hyperparameters": {"global_batch_size": data.BATCH_SIZE}
}


class Recording(harness.Trial):
    """Notes each global batch."""

    def __init__(self, make, context):
        self.context, self.dls, self.seen = context, make(context), {}
        self.model = context.wrap_model(nn.Linear(1, 1))
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        return self.dls.train

    def build_validation_data_loader(self):
        return self.dls.valid

    def train_batch(self, batch, epoch_idx, batch_idx):
        parts = (part.as_subclass(torch.Tensor) for part in batch)
        self.seen[batch_idx] = [self.context.distributed.all_gather(part) for part in parts]
        self.model(torch.ones(len(batch[0]), 1)).mean().backward()
        self.context.step_optimizer(self.optimizer)
        return {}

    def evaluate_batch(self, batch):
        return {"loss": batch[0].double().mean()}

    def found(self):
        return self.seen


def recording(make):
    return partial(Recording, lambda context: make())


def assert_same_batches(results, alone):
    for result in [alone, *results]:
        assert not isinstance(result, str), result
        assert not result.notices
        torch.testing.assert_close(result.found, alone.found, rtol=0, atol=0)
        assert result.outcome.metrics == pytest.approx(alone.outcome.metrics)


@pytest.mark.parametrize("kind", KINDS)
def test_three_ranks_get_the_batches_of_one_also_after_a_resume(groups, kind, tmp_path):
    trial, group = recording(KINDS[kind]), groups(3, "torch")
    alone = train_here(trial, CONFIG)
    assert group.train(*until(6, trial, CONFIG, tmp_path))[0] == "began at 0"
    assert_same_batches(group.train(trial, CONFIG, tmp_path), alone)


def test_an_epoch_has_each_sample_once_and_in_its_own_order():
    seen = train_here(recording(data.vectors), CONFIG).found
    first, second = (torch.cat([seen[n][0] for n in range(at, at + 4)]) for at in (0, 4))
    assert sorted(first.tolist()) == sorted(data.samples()[0][: data.TRAINING].tolist())
    assert sorted(first.tolist()) == sorted(second.tolist()) and not torch.equal(first, second)


def test_batch_transforms_are_applied_and_validation_is_not_augmented():
    result = train_here(recording(data.images), CONFIG)
    assert result.found[0][0].min() < 0  # normalised
    valid = torch.cat([x for x, _ in data.images().valid])
    assert result.outcome.metrics["loss"] == pytest.approx(valid.double().mean().item())


@pytest.mark.parametrize("kind", ["vectors", "language"])
def test_the_per_slot_batch_size_gives_the_global_batch_too(groups, kind):
    trial = partial(Recording, lambda context: KINDS[kind](bs=context.get_per_slot_batch_size()))
    assert_same_batches(groups(3, "torch").train(trial, CONFIG), train_here(trial, CONFIG))


class Regressing(Recording):
    def __init__(self, most_samples, context):
        super().__init__(lambda context: data.vectors(), context)
        self.most_samples = most_samples

    def train_batch(self, batch, epoch_idx, batch_idx):
        assert len(batch[0]) <= self.most_samples
        (self.model(batch[0][:, :1].float())[:, 0] - batch[1]).square().mean().backward()
        self.context.step_optimizer(self.optimizer)
        return {}

    def found(self):
        return dict(self.model.state_dict())


def test_their_batches_are_cut_into_micro_batches(groups):
    trial, config = partial(Regressing, 2), CONFIG | {"optimizations": {"micro_batch_size": 2}}
    whole = train_here(partial(Regressing, data.BATCH_SIZE), CONFIG)
    alone = train_here(trial, config)
    torch.testing.assert_close(alone.found, whole.found)
    assert alone.outcome.metrics == pytest.approx(whole.outcome.metrics)
    assert_same_batches(groups(3, "torch").train(trial, config), alone)


def test_a_script_may_loop_over_them(groups):
    def script(context):
        optimizer = context.wrap_optimizer(torch.optim.SGD(nn.Linear(1, 1).parameters()))
        seen = []
        for x, _ in context.batches(data.images().train):
            seen.append(context.distributed.all_gather(x.as_subclass(torch.Tensor)))
            optimizer.step()
        return seen

    one, three = (groups(n, "torch").run(partial(on_rank, script, {}, None))[0] for n in (1, 3))
    assert list(map(len, three.found)) == [7, 7, 7, 2]
    torch.testing.assert_close(three.found, one.found, rtol=0, atol=0)


def test_a_table_whose_columns_have_changed_places_is_not_resumed(tmp_path):
    train_here(*until(2, recording(data.table), CONFIG, tmp_path))
    swapped = recording(partial(data.table, columns="bad"))
    assert "Pass `cont_names=['a', 'b', 'd']`" in train_here(swapped, CONFIG, tmp_path)


def with_training(loader_for):
    def make(context):
        dls = data.vectors()
        dls.train = loader_for(dls, context.distributed.rank)
        return dls

    return partial(Recording, make)


def own_part(dls, rank):
    return dls.train.new(dls.train_ds[rank::3], bs=2)


class OnlyIterable:
    def __init__(self, dls, rank):
        self.loader = own_part(dls, rank)

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("batches", [own_part, OnlyIterable])
def test_each_ranks_own_batches_are_taken_as_the_message_advises(groups, batches):
    trial = with_training(lambda *place: harness.DataLoader(batches(*place), None, sharded=True))
    seen = groups(3, "torch").train(trial, CONFIG)[0].found
    epoch = torch.cat([seen[number][0] for number in range(4)])
    assert sorted(epoch.tolist()) == sorted(data.samples()[0][: data.TRAINING].tolist())


def time_first(dls, rank):
    return dls.train.new(bs=2, after_batch=lambda tensor: tensor.t())


REFUSED = {
    "each rank other batches": own_part,
    "`dls.train` or `dls.valid`": lambda dls, rank: data.vectors(),
    "cannot be indexed": lambda dls, rank: harness.DataLoader(dls.train, 2),
    "samples in the first dimension": time_first,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_cut_is_refused(groups, message):
    assert message in groups(3, "torch").train(with_training(REFUSED[message]), CONFIG)[0]
