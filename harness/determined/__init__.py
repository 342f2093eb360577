"""Runs Determined's projects: those of PyTorchTrial, of the Core API, and plain scripts.

The names here are those of `import determined as det`, which leads here while a trial runs.

A project is taken for Determined's if its entrypoint imports `determined` or `harness.pytorch`,
directly or not, or is a script that imports nothing of the harness's. Configs of 0.37 work too. The
manual has the main differences from Determined, and these are the rarer ones:

- A script that starts no ranks, or starts its own workers, runs once with all the slots. Behind
  `torch_distributed` it gets torchrun's variables and a default group. `fit` is called once.
- `check`, `evaluate` and `load_trial` run a script as far as `fit`. Under `harness run`,
  `fit(latest_checkpoint=)` is a warm start, and a run's own checkpoint always wins.
- Validation leaves the random generators alone. A checkpoint that is due at the last batch follows
  the final validation. Schedulers and scalers that were never wrapped are stored too.
- A function reducer that fails on an empty list gives no metric in that phase.
- `experimental.use_amp()` also works on a CPU. For `configure_apex_amp`, set `precision`.
- On several machines, the ranks of all must call `gather_local` and its like.
- `determined.horovod.hvd` has ranks and sizes, `allreduce`, `allgather`, `broadcast`, the `_object`
  forms and `barrier`, on either back end.
- The trial's own TensorBoard writer and profiler write to `tensorboard/trial`.
- `get_experiment_config()` has no ignored key that may hold credentials. `get_experiment_id()` is
  1. `save_experiment_best` is a floor for `save_trial_best`.
"""

import lazy_loader

from harness.errors import InvalidHP

__all__ = [
    "LOG_FORMAT",
    "ClusterInfo",
    "InvalidHP",
    "TrialInfo",
    "core",
    "get_cluster_info",
    "import_from_path",
]

__version__ = "0.38.1"
"""The release of Determined whose interface this is."""

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

# The names in __init__.pyi load on first use: a native project needs none of them.
__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
