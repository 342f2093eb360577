"""What a Determined trial's context knows, beyond the state of the run."""

from dataclasses import dataclass, field
from typing import Any

from harness.determined.origin import Origin
from harness.determined.translation import Translation
from harness.training.run_state import RunState


@dataclass
class DeterminedState:
    """Shared by the context, its `experimental`, and the code that adapts the trial."""

    run: RunState
    translation: Translation
    origin: Origin = field(default_factory=Origin)
    hparams: dict[str, Any] | None = None
    """A script's own, which may be any objects, and so are not validated."""
    exp_conf: dict[str, Any] | None = None
    script_frequency: int | None = None
    """That of `pytorch.init`. A script's accumulation ignores the experiment file."""
    batches_per_epoch: int | None = None
    amp_scaler: Any = None
    """Set by `experimental.use_amp`."""
    takes_loaders_as_given: bool = False
    gave_initial_batch: bool = False
