import time

import psutil
import pytest

both_backends = pytest.mark.parametrize("backend", ["torch", "horovod"])


def survivors(pids, patience=30):
    """Those of the processes that have not ended, though given time to."""

    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while (left := [pid for pid in pids if running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left
