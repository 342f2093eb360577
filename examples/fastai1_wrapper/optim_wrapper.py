"""An optimizer in the style of fastai 1, as much detection code still has. Plain PyTorch."""

import torch


class OptimWrapper:
    """Holds a torch optimizer, and applies decoupled weight decay around its step."""

    def __init__(self, opt, wd):
        self.opt, self.wd = opt, wd
        self._lr = opt.param_groups[0]["lr"]

    @property
    def lr(self):
        return self._lr

    @lr.setter
    def lr(self, value):
        self._lr = value
        for group in self.opt.param_groups:
            group["lr"] = value

    @torch.no_grad()
    def step(self):
        for group in self.opt.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    parameter.mul_(1 - self.wd * self._lr)
        self.opt.step()

    def zero_grad(self):
        self.opt.zero_grad()

    def __getattr__(self, name):
        # As in fastai 1, a name that neither object has is None rather than an error.
        return getattr(self.opt, name, None)
