"""Optimizers as data. Users import `registry`, the public face of this package."""

import lazy_loader

# The names in __init__.pyi load on first use, so that reading a configuration needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
