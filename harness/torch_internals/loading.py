"""What a module's `load_state_dict` will do with the tensors that it is given."""

from torch import nn


def has_own_loading(module: nn.Module) -> bool:
    """Whether code other than torch's plain copy sees its tensors, and those of its children."""
    methods = module.load_state_dict, module._load_from_state_dict
    is_torchs = all(getattr(each, "__module__", "").startswith("torch.") for each in methods)
    return not is_torchs or bool(module._load_state_dict_pre_hooks)
