"""Optimizers in the shapes that people write them. Nothing here imports the registry."""

import torch


class Projector:
    """PCGrad's shape: no groups and no state of its own."""

    def __init__(self, optimizer):
        self._optim = optimizer

    def step(self):
        self._optim.step()

    def zero_grad(self):
        self._optim.zero_grad()


class TwoStepSam(torch.optim.Optimizer):
    """The usual SAM: it builds its base, shares its groups, and leaves it out of state_dict()."""

    def __init__(self, params, base_optimizer, rho=0.05, **kwargs):
        super().__init__(params, dict(rho=rho, **kwargs))
        self.base_optimizer = base_optimizer(self.param_groups, **kwargs)
        self.param_groups = self.base_optimizer.param_groups

    def _moving(self):
        return [p for group in self.param_groups for p in group["params"] if p.grad is not None]

    @torch.no_grad()
    def first_step(self):
        norm = torch.cat([p.grad.flatten() for p in self._moving()]).norm()
        for p in self._moving():
            self.state[p]["before"] = p.clone()
            p += p.grad * self.param_groups[0]["rho"] / (norm + 1e-12)

    @torch.no_grad()
    def second_step(self):
        for p in self._moving():
            p.copy_(self.state[p]["before"])
        self.base_optimizer.step()

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


class CachingWrapper:
    """fastai 1's shape: groups in pairs, cached settings, and None for unknown attributes."""

    def __init__(self, opt, wd):
        self.opt = opt
        self._lr = [group["lr"] for group in opt.param_groups[::2]]
        self._wd = [wd] * len(self._lr)

    def __getattr__(self, name):
        return getattr(self.opt, name, None)

    def _per_pair(self, value):
        return value if isinstance(value, list) else [value] * len(self._lr)

    @property
    def lr(self):
        return self._lr[-1]

    @lr.setter
    def lr(self, value):
        self._lr = self._per_pair(value)
        for index, group in enumerate(self.opt.param_groups):
            group["lr"] = self._lr[index // 2]

    @property
    def wd(self):
        return self._wd[-1]

    @wd.setter
    def wd(self, value):
        self._wd = self._per_pair(value)

    def step(self):
        for index, group in enumerate(self.opt.param_groups):
            for p in group["params"]:
                p.data.mul_(1 - self._wd[index // 2] * self._lr[index // 2])
        self.opt.step()


def caching_adam(model, lr, wd):
    groups = [
        {"params": [p for p in part.parameters() if (p.ndim == 2) == is_matrix]}
        for part in model.children()
        for is_matrix in (True, False)
    ]
    return CachingWrapper(torch.optim.Adam(groups, lr), wd)


class SignDescent:
    """Like nothing else, and so in need of a family."""

    def __init__(self, weights, rate=0.01):
        self.weights, self.rate = list(weights), rate
        self.trails = [torch.zeros_like(weight) for weight in self.weights]

    def step(self):
        for weight, trail in zip(self.weights, self.trails, strict=True):
            weight.data -= self.rate * trail.lerp_(weight.grad, 0.5).sign()


def centre_gradient(p, strength=1.0, **kwargs):
    p.grad.sub_(p.grad.mean(), alpha=strength)


def running_max(p, largest=0.0, **kwargs):
    return {"largest": max(largest, p.grad.abs().max().item())}


def scaled_step(p, lr, grad_avg, largest, **kwargs):
    p.data.add_(grad_avg, alpha=-lr / largest)


def too_strict(p, lr):
    p.data.add_(p.grad, alpha=-lr)


def halving(step):
    return 0.5**step
