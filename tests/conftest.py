import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run, and no failure merely because the machine is busy.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


def setup_of(item):
    """The ranks and back end among a test's parameters: as `ranks` and `backend`, or as a pair."""
    values = item.callspec.params if hasattr(item, "callspec") else {}
    for value in [(values.get("ranks"), values.get("backend")), *values.values()]:
        match value:
            case (int(ranks), "torch" | "horovod" as backend):
                return ranks, backend
    return None


def pytest_collection_modifyitems(items):
    mark_further_setups(items)
    skip_without_gpu(items)


def mark_further_setups(items):
    """Each set-up costs a launch, so a file has one that is quick: two ranks, if it has those.

    Its others are slow, and those with more ranks than that are long.
    """
    setups = {item: setup for item in items if (setup := setup_of(item))}
    quick = {}
    for item in sorted(setups, key=lambda item: (setups[item][0] != 2, setups[item][1] != "torch")):
        if quick.setdefault(item.path, setups[item]) != setups[item]:
            item.add_marker(pytest.mark.slow)
        if setups[item][0] > quick[item.path][0] > 1:
            item.add_marker(pytest.mark.long)


def skip_without_gpu(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not needing_gpu:
        return
    import torch  # slow to import, and many tests do without it

    if not torch.cuda.is_available():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
