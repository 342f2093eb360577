from .checkpoints import open_checkpoint as open_checkpoint
from .folder import RunFolder as RunFolder
from .metrics import MetricsLog as MetricsLog
from .metrics import read_metrics as read_metrics
