"""Compilers and optimizers of a user's own, for the target `cpu`."""

import torch
from torch._dynamo import register_backend


@register_backend
def as_it_is(graph, inputs):
    return graph


@register_backend
def always_raises(graph, inputs):
    raise RuntimeError("this backend has no graphs")


class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr, keep=0.9):
        super().__init__(params, {"lr": lr, "keep": keep})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                average = self.state[weight].setdefault("average", self.new_state(weight))
                average.copy_(average * group["keep"] + weight.grad)
                weight.sub_(self.size(group, weight) * average.tanh())

    def new_state(self, weight):
        return torch.zeros_like(weight)

    def size(self, group, weight):
        return group["lr"]


class WrongInFloat32(Signs):
    def size(self, group, weight):
        return group["lr"] * (1.02 if weight.dtype == torch.float32 else 1)


class Narrow(Signs):
    def new_state(self, weight):
        return torch.zeros_like(weight, dtype=torch.bfloat16)


class Coupled(Signs):
    def size(self, group, weight):
        return group["lr"] / len(group["params"])


class Noisy(Signs):
    def size(self, group, weight):
        return group["lr"] * torch.rand(())
