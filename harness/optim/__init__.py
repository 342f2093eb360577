"""Makes any optimizer, under any pattern of backward calls, step as a serial loop would.

Other packages use only the names below. Start reading at `engine.py`.

A *window* is the batches that one real step covers. A gradient's *weight* is the number of items
that its loss is a mean over. Four files hold the plain path:

- `engine.py` begins and ends a batch, and takes each backward call. It is always in one `Phase`.
- `sync.py` runs a backward call with or without a reduction.
- `stepper.py` says what `step()` contributes, and when the weights move.
- `window.py` says where a window lies, and holds its sums.

`policy.py` decides whether reductions wait for the window's end. If they do, `backward()` leaves
this rank's own gradient in `.grad`, and `step()` adds it to the sums, times its weight. The last
`step()` also sums over the ranks, divides by the total weight, clips, takes the real step, and puts
the batch's own `.grad` back. Where a step is sure to follow, `early.py` moves that work into
`backward()`. After a reduction `.grad` is the bucket's own memory, so nothing is copied back.
"""

from harness.optim.engine import Engine
from harness.optim.interface import BatchInfo, EngineObserver, ManagedOptimizer, Phase, PieceInfo
from harness.optim.pieces.engine import PieceEngine
from harness.optim.pieces.stepper import ONCE_PER_PIECE, SCHEDULE_REMEDY
from harness.optim.precision import LossScaler
from harness.optim.readback import Readback
from harness.optim.replicas import ReplicasDiffer, checksums, fingerprint, to_host
from harness.optim.window import AccumulationSchedule
from harness.optim.wrapper import WrappedOptimizer

__all__ = [
    "ONCE_PER_PIECE",
    "SCHEDULE_REMEDY",
    "AccumulationSchedule",
    "BatchInfo",
    "Engine",
    "EngineObserver",
    "LossScaler",
    "ManagedOptimizer",
    "Phase",
    "PieceEngine",
    "PieceInfo",
    "Readback",
    "ReplicasDiffer",
    "WrappedOptimizer",
    "checksums",
    "fingerprint",
    "to_host",
]
