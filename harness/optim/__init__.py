"""Makes any optimizer, under any pattern of backward calls, step as a serial loop would.

Other packages use only the names below. Start reading at `engine.py`.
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
