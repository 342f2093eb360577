"""All of the private torch API that the harness uses, and a test that it works as assumed.

While a trial trains, `torch.autograd._engine_run_backward` is replaced, since every spelling of
backward passes through it. On several ranks or under `combine`, `Tensor.grad` becomes a property
that notes its callers. On several ranks, torch.distributed's functions, `SyncBatchNorm.forward` and
the two cross-entropy kernels are diverted too.
"""

from harness.torch_internals.checks import self_test
from harness.torch_internals.cross_entropy import watch_cross_entropy
from harness.torch_internals.diversion import diverted, is_in_backward
from harness.torch_internals.interception import (
    BackwardCall,
    GradAccess,
    GradCall,
    intercept_backward,
    watch_grad,
)
from harness.torch_internals.loss_graph import LossTerm, loss_terms
from harness.torch_internals.members import (
    SCALER_QUERY,
    STEPPED_FLAG,
    TorchDispatchMode,
    buffers_of,
    count_accumulation_hooks,
    functional_collectives,
    get_grad,
    hook_tables,
    in_every_loader_worker,
    is_vmapped,
    module_hooks,
    references,
    renamed_like,
    schema,
    set_grad,
    storage_references,
    tree_any_only,
    tree_leaves,
    tree_map,
    tree_map_only,
    uncompiled,
    uncompiled_name,
    version,
)
from harness.torch_internals.mixing import (
    batch_statistics,
    gathers_without_gradient,
    sample_pairs,
)

__all__ = [
    "SCALER_QUERY",
    "STEPPED_FLAG",
    "BackwardCall",
    "GradAccess",
    "GradCall",
    "LossTerm",
    "TorchDispatchMode",
    "batch_statistics",
    "buffers_of",
    "count_accumulation_hooks",
    "diverted",
    "functional_collectives",
    "gathers_without_gradient",
    "get_grad",
    "hook_tables",
    "in_every_loader_worker",
    "intercept_backward",
    "is_in_backward",
    "is_vmapped",
    "loss_terms",
    "module_hooks",
    "references",
    "renamed_like",
    "sample_pairs",
    "schema",
    "self_test",
    "set_grad",
    "storage_references",
    "tree_any_only",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "uncompiled",
    "uncompiled_name",
    "version",
    "watch_cross_entropy",
    "watch_grad",
]
