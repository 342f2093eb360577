import pytest

from harness.launch.ranks import Placement
from tests.group import Group

_PRELOADED = "harness.learner", "tests.learner.programs"
# Those import wandb, whose temporary folder the first fork to exit removes. Such a variable gives
# them a fork server of their own, so that other tests do not inherit that.
_OWN_SERVER = {"TORCH_TESTS_OF": "learner"}


@pytest.fixture(scope="package")
def groups():
    """`groups(ranks, backend)` stays up for all of these files."""
    started = {}

    def group(ranks, backend):
        if (ranks, backend) not in started:
            placement = Placement(ranks, backend, device="cpu", timeout=120)
            started[ranks, backend] = Group(placement, _PRELOADED, _OWN_SERVER)
        return started[ranks, backend]

    yield group
    for each in started.values():
        each.close()
