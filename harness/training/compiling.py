"""`optimizations.compile`, in pieces small enough for gradients to be sent during backward."""

from torch import nn


def compile_in_place(module: nn.Module, piece_bytes: float) -> None:
    """A compiled graph yields its gradients all at once, so no graph should span many buckets."""
    size = sum(p.nbytes for p in module.parameters() if not nn.parameter.is_lazy(p))
    children = list(module.children())
    is_container = type(module).forward is nn.Module.forward
    if is_container or (children and size > piece_bytes):
        for child in children:
            compile_in_place(child, piece_bytes)
    else:
        module.compile()
