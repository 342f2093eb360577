"""Starts three workers itself, which pose as two machines, and has each go through `surface`."""

import subprocess
import sys
import tempfile

import determined as det
import surface

if len(sys.argv) == 1:
    slots = len(det.get_cluster_info().slot_ids)
    workers = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range(slots + 1)]
    sys.exit(max(worker.wait() for worker in workers))

rank = int(sys.argv[1])
distributed = det.core.DistributedContext(
    rank=rank,
    size=3,
    local_rank=max(rank - 1, 0),
    local_size=2 if rank else 1,
    cross_rank=min(rank, 1),
    cross_size=2,
    chief_ip="127.0.0.1",
)
with tempfile.TemporaryDirectory() as root, det.core.init(distributed=distributed) as core:
    surface.main(core, root)
