"""The machine's GPUs, through torch's device-neutral interfaces. Nothing here starts one."""

import torch

# CUDA, which is ROCm's name too, and a plug-in that has no name of its own, such as the tests'
# stand-in. Any other accelerator would need collectives other than NCCL, and is left alone.
_GPU_TYPES = ("cuda", "privateuseone")


def gpu_type() -> str:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator and accelerator.type in _GPU_TYPES else "cuda"


def gpu_count() -> int:
    return torch.get_device_module(gpu_type()).device_count()


def has_gpu() -> bool:
    return torch.get_device_module(gpu_type()).is_available()
