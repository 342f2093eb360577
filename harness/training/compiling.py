"""`optimizations.compile`, in pieces small enough for gradients to be sent during backward."""

from torch import nn

# An attention block or an MLP stays whole however wide it is: single layers leave nothing to fuse.
_MATRICES_IN_A_BLOCK = 4


def compile_in_place(module: nn.Module, piece_bytes: float, is_part: bool = False) -> None:
    """A compiled graph yields its gradients all at once, so no graph should span many buckets."""
    parameters = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
    is_large = sum(p.nbytes for p in parameters) > piece_bytes
    is_block = is_part and sum(p.ndim > 1 for p in parameters) <= _MATRICES_IN_A_BLOCK
    children = list(module.children())
    is_container = type(module).forward is nn.Module.forward
    if is_container or (children and is_large and not is_block):
        for child in children:
            compile_in_place(child, piece_bytes, is_part=True)
    else:
        module.compile()
