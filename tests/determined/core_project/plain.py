"""Uses nothing of Determined's."""

import os
import signal
import sys
import time

with open(sys.argv[1], "a") as file:
    print(os.environ.get("RANK"), file=file)
if "--wait" in sys.argv:
    os.kill(os.getppid(), signal.SIGUSR1)  # as a scheduler would signal the job
    time.sleep(60)
