"""Keeping the outputs of a model's modules, for a stack that runs the model's own Python."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import Tensor, nn


@contextlib.contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Each module's first output, in the order in which they were finished."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, output: Any) -> None:
        output = output[0] if isinstance(output, (tuple, list)) and output else output
        if name and isinstance(output, Tensor) and output.is_floating_point():
            outputs.setdefault(name, output.detach().to("cpu", copy=True))

    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
        for name, module in model.named_modules()
    ]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()
