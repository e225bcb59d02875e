"""Faults in one place of a backward pass, and small models in which that place is known."""

import torch
import torch.nn.functional as F
from tape_models import classify, rows
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep_torch.trainer import TorchTrainer


def pooled():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3)), rows(2, 8, 8), classify


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(torch.cat([F.softplus(self.left(x)), self.right(x).tanh()], 1))


def branches():
    return Branches(), rows(6), classify


def _uneven(tensor):
    """Wrong by another factor in each element, so that no one factor explains it."""
    return tensor * torch.linspace(0.5, 0.9, tensor.numel()).view(tensor.shape).to(tensor.dtype)


class _Spoiling(TorchDispatchMode):
    def __init__(self, operator, place):
        super().__init__()
        self.operator, self.place = operator, place

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ != self.operator:
            return result
        if not self.place:
            return _uneven(result)
        return tuple(_uneven(t) if n == int(self.place) else t for n, t in enumerate(result))


class WrongKernel(TorchTrainer):
    """The variant `fault` is an operator, with `:N` for one of several results."""

    def accumulate(self, micro_batches):
        with _Spoiling(*self.spec.variant("fault").partition(":")[::2]):
            return super().accumulate(micro_batches)


class _SummingInTurn(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.convolution_backward.default or result[2] is None:
            return result
        return (*result[:2], sum(args[0].movedim(1, -1).flatten(0, -2)))


class NarrowBiasSums(TorchTrainer):
    """A convolution's bias gradient is rounded after each of its terms."""

    def accumulate(self, micro_batches):
        with _SummingInTurn():
            return super().accumulate(micro_batches)


class Exchanging(TorchTrainer):
    """The last micro-batch's gradients of the two tensors in `fault` go to each other."""

    def accumulate(self, micro_batches):
        one, other = (self.parameters[name] for name in self.spec.variant("fault").split())
        losses = []
        for turn, inputs in enumerate(micro_batches, 1):
            losses.append(self.forward(inputs) / len(micro_batches))
            if turn == len(micro_batches):
                own = torch.autograd.grad(losses[-1], (one, other), retain_graph=True)
            losses[-1].backward()
        one.grad += own[1].view_as(one) - own[0]
        other.grad += own[0].view_as(other) - own[1]
        return float(sum(losses).detach())


class Losing(TorchTrainer):
    def accumulate(self, micro_batches):
        loss = super().accumulate(micro_batches)
        for name in self.spec.variant("fault").split():
            self.parameters[name].grad.zero_()
        return loss


class Reversing(TorchTrainer):
    """The rows of `all` inputs are in reverse, which is sound, or those of `one` are."""

    def forward(self, inputs):
        moved = list(inputs)[: 1 if self.spec.variant("fault") == "one" else None]
        return super().forward({**inputs, **{name: inputs[name].flip(0) for name in moved}})
