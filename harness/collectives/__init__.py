"""How ranks talk to each other: Horovod, torch.distributed or one process, behind one interface."""

import lazy_loader

# The names in __init__.pyi load on first use: the launcher needs this package without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
