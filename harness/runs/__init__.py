"""What a run leaves behind: its record, metrics, checkpoints and report."""

import lazy_loader

# The names in __init__.pyi load on first use: only checkpoints need torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
