"""What a run leaves behind: its record, metrics, checkpoints and report.

Only `harness.runs.checkpoints` imports torch.
"""

from harness.runs.folder import RunFolder
from harness.runs.metrics import MetricsLog, read_metrics

__all__ = ["MetricsLog", "RunFolder", "read_metrics"]
