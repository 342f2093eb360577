"""Buckets leave while backward still runs. Weights cannot show that, so bytes are counted."""

from functools import partial

import pytest
from torch import nn

from tests.exactness.patterns import Plain
from tests.exactness.under_harness import job
from tests.jobs import Placement, launch, run_job

BATCHES = 12
SETTLED = range(6, BATCHES)  # The first window is watched, and the second shows what to send.
TINY = {"width": 16, "tensor_fusion_threshold": 16 * 17 * 8 / 2**20}  # a layer to a bucket

# The settings, and which of those batches send gradients.
CASES = {
    "no accumulation": (TINY | {"frequency": 1}, SETTLED),
    "accumulation": (TINY | {"frequency": 3}, [8, 11]),
    "every backward": (TINY | {"frequency": 3, "reduce": "every_backward"}, SETTLED),
    "default buckets": ({"width": 600, "frequency": 3}, [8, 11]),  # 12 MB, less than one bucket
}


class Counting(Plain):
    """Notes the bytes that have left when backward reaches the first layer, and in all of it."""

    def __init__(self, collectives, width, kit):
        self.collectives, self.width = collectives, width
        self.early, self.in_batch = {}, {}
        super().__init__(kit)

    def make_model(self):
        hidden = [nn.Linear(self.width, self.width) for _ in range(4)]
        return nn.Sequential(nn.Linear(4, self.width), *hidden, nn.Linear(self.width, 2)).double()

    def train(self, x, y, index):
        before = self.collectives.bytes_reduced

        def note(grad):
            self.early[index] = self.collectives.bytes_reduced - before

        first = self.model[0](x)
        first.register_hook(note)
        (self.model[1:](first).tanh() - y).pow(2).mean().backward()
        self.step()
        self.in_batch[index] = self.collectives.bytes_reduced - before

    def weights(self):
        size = sum(parameter.nbytes for parameter in self.model.parameters())
        return size, self.early, self.in_batch


def count(collectives, width, frequency, **optimizations):
    pattern = partial(Counting, collectives, width)
    return run_job(collectives, *job(pattern, frequency, batches=BATCHES, **optimizations)).found


def count_all(collectives, link):
    return {name: count(collectives, **settings) for name, (settings, _) in CASES.items()}


@pytest.fixture(scope="module", params=["torch", "horovod"])
def counted(request):
    return launch(count_all, Placement(ranks=2, backend=request.param, device="cpu", timeout=120))


@pytest.mark.parametrize("name", CASES)
def test_most_gradients_have_left_before_backward_ends(counted, name):
    for of_rank in counted:
        size, early, in_batch = of_rank[name]
        sending = [index for index in SETTLED if in_batch[index]]
        assert sending == list(CASES[name][1])
        for index in sending:
            assert early[index] > size / 2
            assert in_batch[index] < size * 1.1  # So what left early was not sent again.
