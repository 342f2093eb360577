import contextlib
import gc
import importlib
import io

import pytest

from harness.launch.placement import Placement
from tests.group import Group


class Ranks:
    """Three ranks on which real Horovod is running."""

    def __init__(self):
        self.group = Group(
            Placement(3, "horovod", "cpu", threads=1, timeout=60), preload=["fastai.optimizer"]
        )

    def run(self, script):
        """By rank, what `script(hvd)` returns with our module, and what it is told."""

        def work(_):
            import harness.horovod as hvd
            from harness.horovod.driver import driver

            if not gc.get_freeze_count():
                gc.freeze()  # Each start of an engine collects garbage.
            with contextlib.redirect_stderr(io.StringIO()) as told:
                try:
                    return script(hvd), told.getvalue()
                finally:
                    driver.stop()

        return tuple(zip(*self.group.run(work), strict=True))

    def run_in_horovod(self, script):
        return self.group.run(lambda _: script(importlib.import_module("horovod.torch")))


@pytest.fixture(scope="package")
def ranks():
    started = Ranks()
    yield started
    started.group.close()
