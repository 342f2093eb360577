"""Gradient surgery for several tasks (Yu et al., 2020), in plain PyTorch."""

import random

import torch


class PCGrad:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        self.optimizer.step()

    def pc_backward(self, losses):
        """Sets `.grad` to the sum of the tasks' gradients, less the parts that oppose another."""
        gradients = [self.gradient_of(loss) for loss in losses]
        total = 0
        for task, gradient in enumerate(gradients):
            others = gradients[:task] + gradients[task + 1 :]
            random.shuffle(others)
            for other in others:
                if (overlap := gradient @ other) < 0:
                    gradient = gradient - overlap / (other @ other) * other
            total = total + gradient
        pieces = total.split([p.numel() for p in self.parameters])
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.grad = piece.view_as(parameter)

    def gradient_of(self, loss):
        self.zero_grad()
        loss.backward(retain_graph=True)
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        return torch.cat([grad.flatten() for grad in grads])
