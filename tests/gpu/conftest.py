from contextlib import closing

import pytest

from harness.launch.ranks import Placement
from tests.gpu import DEVICE
from tests.group import Group


@pytest.fixture(
    scope="module",
    params=[(2, "horovod"), (2, "torch"), (1, "torch")],
    ids=["horovod", "torch", "single"],
)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def group(request, setup):
    """A file's `HANG_SECONDS` replaces the time without progress that fails a test."""
    timeout = getattr(request.module, "HANG_SECONDS", 60)
    placement = Placement(*setup, DEVICE, share_gpus=True, timeout=timeout)
    with closing(Group(placement, ["harness.training.loop", "fastai.optimizer"])) as group:
        yield group


@pytest.fixture(params=[1, 3])
def k(request):
    """Batches in an accumulation window."""
    return request.param


@pytest.fixture
def results(group, k):
    """As in tests/exactness/test_settings.py, but a job is trained only when a test asks for it."""
    from tests.exactness.test_settings import make_jobs

    class Results(dict):
        def __missing__(self, name):
            return self.setdefault(name, group.train(*make_jobs(k)[name]))

    return Results()
