"""All of the private torch API that the harness uses, and a test that it works as assumed."""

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
    functional_collectives,
    get_grad,
    hook_tables,
    in_every_loader_worker,
    is_vmapped,
    module_hooks,
    references,
    schema,
    set_grad,
    storage_references,
    tree_any_only,
    tree_leaves,
    tree_map,
    tree_map_only,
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
    "sample_pairs",
    "schema",
    "self_test",
    "set_grad",
    "storage_references",
    "tree_any_only",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "version",
    "watch_cross_entropy",
    "watch_grad",
]
