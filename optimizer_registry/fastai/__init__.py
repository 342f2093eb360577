"""fastai's recipes. Imported only when one is used, as importing fastai takes seconds."""

import warnings
from importlib import import_module

with warnings.catch_warnings():
    # fastai scripts a function as it loads; users can do nothing about torch's notice.
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    import_module("fastai.optimizer")
