"""Checkpoints: JSON and safetensors, so that loading one never runs code."""

from harness.runs.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from harness.runs.checkpoints.store import CheckpointStore
from harness.runs.checkpoints.weights import export_weights, load_weights, open_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpoint",
    "export_weights",
    "load_weights",
    "open_checkpoint",
]
