"""Recognises out-of-memory errors, and has the texts about them."""

ADVICE = (
    "To fit the same global batch into less memory, set `optimizations.micro_batch_size` to `auto` "
    "or to a smaller number of samples. That may be done at a resume."
)
RECOVERED = "ran out of memory, and goes on in pieces"
"""Marks the notice of a smaller piece size, which `harness verify` must not take for a cause."""
# The CPU's allocator and the GPU's libraries raise a plain RuntimeError.
_SIGNS = "DefaultCPUAllocator", "_STATUS_ALLOC_FAILED", "CUDA error: out of memory"


def is_out_of_memory(error: BaseException) -> bool:
    """Also if a library has raised an error of its own from it."""
    return any(map(_says_so, filter(None, (error, error.__cause__))))


def _says_so(error: BaseException) -> bool:
    import torch  # `harness verify` reads the texts above, and only its ranks need torch.

    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)
