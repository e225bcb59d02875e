"""Keeping the outputs of a model's modules: on the host, or inside a graph that a stack builds."""

from __future__ import annotations

import contextlib
from typing import Any, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

_TAP = "truestep_output"
_UNWRITTEN = 96.0
"""What a tap holds at first. Every type holds it exactly, and a wrong output is more often zero."""


def _first_tensor(output: Any) -> Tensor | None:
    output = output[0] if isinstance(output, (tuple, list)) and output else output
    return output if isinstance(output, Tensor) and output.is_floating_point() else None


@contextlib.contextmanager
def watching(model: nn.Module, last: bool = False) -> Iterator[dict[str, Tensor]]:
    """Each module's first output, or its last, in the order in which they were finished."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, output: Any) -> None:
        # A recompute would bring the blocks again, from the last to the first.
        is_recomputed = torch._C._current_graph_task_id() != -1
        if name and not is_recomputed and (tensor := _first_tensor(output)) is not None:
            if last:
                outputs.pop(name, None)
            outputs.setdefault(name, tensor.detach().to("cpu", copy=True))

    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
        for name, module in model.named_modules()
    ]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()


def _write_tap(module: nn.Module, inputs: Any, output: Any) -> None:
    tap, tensor = getattr(module, _TAP), _first_tensor(output)
    if tensor is not None and tensor.shape == tap.shape:
        tap.copy_(tensor.detach())


class Taps:
    """Has modules copy their outputs into buffers, which a stack shows along with its weights.

    A compiler takes that into its graph as it does BatchNorm's statistics, so no plugin need help.
    """

    def __init__(
        self, model: nn.Module, examples: Mapping[str, Tensor], names: Collection[str]
    ) -> None:
        """`examples` give the outputs' shapes. Without `names`, all of those modules are tapped."""
        self._seen: dict[str, Tensor] = {}
        for name in filter(examples.__contains__, names or examples):
            module = model.get_submodule(name)
            module.register_buffer(_TAP, torch.full(examples[name].shape, _UNWRITTEN))
            module.register_forward_hook(_write_tap)

    def without(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A trainer's weights as the plain model has them."""
        self._seen = {name: tap.clone() for name, tap in _taps_in(weights).items()}
        return {name: tensor for name, tensor in weights.items() if not name.endswith(_TAP)}

    def written(self, weights: Mapping[str, Tensor], only_new: bool) -> dict[str, Tensor]:
        """The outputs by module; with `only_new`, those that have changed since `without`."""
        return {
            name: tap
            for name, tap in _taps_in(weights).items()
            if (tap != _UNWRITTEN).any() and not (only_new and torch.equal(tap, self._seen[name]))
        }


def _taps_in(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    named = ((name.rpartition("."), tensor) for name, tensor in weights.items())
    return {owner: tensor.detach().cpu() for (owner, _, last), tensor in named if last == _TAP}
