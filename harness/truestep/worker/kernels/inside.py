"""Getting inside a trainer's step, with nothing for its plugin to declare."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten


def in_forward(model: nn.Module, work: Callable[[torch.device], None]) -> None:
    """Do `work` in each forward pass, where what a stack sets up for its kernels is in force."""
    kind: Any = type(model)
    plain = kind.forward

    def before(inputs: Iterable[object]) -> None:
        for tensor in [own for own in inputs if isinstance(own, Tensor)][:1]:
            work(tensor.device)

    def forward(module: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
        before(inputs.values())
        return plain(module, inputs)

    kind.forward = forward
    # A pipeline never calls the whole model.
    for first in list(model.children())[:1]:
        first.register_forward_pre_hook(lambda _, inputs: before(tree_flatten(inputs)[0]))
