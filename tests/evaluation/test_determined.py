"""A Determined project that adds named sets, a test set and torchmetrics."""

import pytest
import yaml

import harness
from harness.runs import RunFolder
from harness.runs.metrics import read_media
from harness.runs.summary import read

MODEL = """
import torch, torchmetrics
from determined import pytorch

NUMBERS = torch.arange(13.0)


class Evens(pytorch.DataLoader):
    def get_data_loader(self, repeat=False, skip=0, num_replicas=1, rank=0):
        return torch.utils.data.DataLoader(self.dataset[::2][rank::num_replicas], 2)


class Notes(pytorch.PyTorchCallback):
    def __init__(self, context):
        self.context = context

    def on_validation_end(self, metrics):
        self.context.log_text("verdict", "fine")


class Sets(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, self.model = context, context.wrap_model(torch.nn.Linear(1, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
        self.sum = context.wrap_reducer(torchmetrics.SumMetric(), "sum")
        context.experimental.disable_dataset_reproducibility_checks()

    def build_callbacks(self):
        return {"notes": Notes(self.context)}

    def build_training_data_loader(self):
        return pytorch.DataLoader(NUMBERS, 2)

    def build_validation_data_loader(self):
        ranks = self.context.distributed
        own = torch.utils.data.DataLoader(NUMBERS[:5][ranks.rank :: ranks.size], 2)
        return {"all": pytorch.DataLoader(NUMBERS, 2), "evens": Evens(NUMBERS), "own": own}

    def build_test_data_loader(self):
        return Evens(NUMBERS + 1)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.model(batch[:, None]).mean())
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        self.sum.update(batch)
        return {"mean": batch.double().mean()}
"""


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_set_is_loaded_as_determined_loads_one(ranks, tmp_path):
    (tmp_path / "with_sets.py").write_text(MODEL)
    experiment = {
        "entrypoint": "with_sets:Sets",
        "hyperparameters": {"global_batch_size": 2 * ranks},
        "resources": {"slots_per_trial": ranks},
        "searcher": {"name": "single", "metric": "all/mean", "max_length": {"batches": 2}},
    }
    (file := tmp_path / "const.yaml").write_text(yaml.safe_dump(experiment))
    harness.run(file, output=(run := tmp_path / "run"), debug=ranks == 1)
    sums, means = {"all": 78, "evens": 42, "own": 10}, {"all": 6, "evens": 6, "own": 2}
    assert read(run).metrics == pytest.approx(
        {f"{name}/sum": sums[name] for name in sums} | {f"{n}/mean": means[n] for n in means}
    )
    assert [each.name for each in read_media(RunFolder(run).metrics_file)] == ["validation/verdict"]
    found = harness.evaluate(run, on="test", overrides=[f"resources.slots_per_trial={ranks}"])
    assert found == read(run).test.metrics == pytest.approx({"sum": 49, "mean": 7})
