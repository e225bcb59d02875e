"""Copies of a large model, since building one costs more than several of its steps."""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

from truestep.target import WorkloadInfo

_WORTH_COPYING = 5_000_000
SURVEYED: dict[WorkloadInfo, Pattern] = {}
"""The patterns whose copies this process has seen to give the loss of their original."""


class Pattern:
    """A model as it was built. Its copies share the memory of its weights, and nothing else.

    It is pickled, since that refuses a closure. A deep copy would keep one that leads to the
    original's modules.
    """

    def __init__(self, model: nn.Module) -> None:
        """Raises for a model that cannot be copied so."""
        weights = list(model.parameters())
        if not all(map(_is_plain, weights)):
            raise TypeError("a copy would lose what is special to a weight")
        places = {id(weight): place for place, weight in enumerate(weights)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                return places.get(id(value))

        Pickler(file := io.BytesIO()).dump(model)
        self._pickled = file.getvalue()
        self._weights = [_like(weight, weight.data) for weight in weights]
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        self._saved = [own for own, weight in zip(self._weights, weights) if id(weight) in saved]

    def copy(self) -> nn.Module:
        weights = [_like(weight, weight.data) for weight in self._weights]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Tensor:
                return weights[place]

        model: nn.Module = Unpickler(io.BytesIO(self._pickled)).load()
        return model

    def forget_values(self) -> None:
        """Free the weights that a trace holds. Later copies have only their shapes."""
        floats = [weight for weight in self._saved if weight.dtype == torch.float32]
        untouched = torch.empty(max((weight.numel() for weight in floats), default=0))
        for weight in floats:
            weight.data = untouched[: weight.numel()].view(weight.shape)


def pattern_of(model: nn.Module) -> Pattern | None:
    """None for a model that is small, or that cannot be copied."""
    with contextlib.suppress(Exception):
        if sum(weight.numel() for weight in model.parameters()) >= _WORTH_COPYING:
            return Pattern(model)
    return None


def _is_plain(weight: Any) -> bool:
    has_hooks = weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None)
    are_flags = all(isinstance(value, (bool, int, str)) for value in vars(weight).values())
    return type(weight) is nn.Parameter and are_flags and not has_hooks


def _like(weight: nn.Parameter, data: Tensor) -> nn.Parameter:
    copy = nn.Parameter(data, weight.requires_grad)
    vars(copy).update(vars(weight))
    return copy
