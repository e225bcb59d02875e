"""How a script that repeats a wrong operator call has PopTorch build it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn

from truestep_ipu import backend


class _Loss(nn.Module):
    def __init__(self, poptorch: Any, loss: Callable[..., Tensor], weights: Sequence[Tensor]):
        super().__init__()
        self.mark_loss, self.loss = poptorch.identity_loss, loss
        self.weights = nn.ParameterList(weight.contiguous() for weight in weights)

    def forward(self, one: Tensor, *others: Tensor) -> Tensor:
        total = self.loss(*self.weights, *(other[0] for other in others)) * one[0]
        marked: Tensor = self.mark_loss(total, "none")
        return marked


def gradients(
    loss: Callable[..., Tensor], weights: Sequence[Tensor], others: Sequence[Tensor]
) -> list[Tensor]:
    _, poptorch = backend.load("auto")
    model, options = _Loss(poptorch, loss, weights), poptorch.Options()
    names = [name for name, _ in model.named_parameters()]
    for name in names:
        options.anchorTensor(name, f"Gradient___{name}")
    executor = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 1.0))
    executor(torch.ones(1), *(other[None].contiguous() for other in others))
    return [executor.getAnchoredTensor(n).reshape(w.shape) for n, w in zip(names, weights)]
