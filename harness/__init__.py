"""A PyTorch trial harness that gives a serial loop's weights on any number of ranks."""

import lazy_loader

# The names in __init__.pyi load on first use, so that the command line answers without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
