"""Which of a model's weights each of an optimizer's tensors stands for."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Callable, Container

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.capture.meshes import part_of
from truestep.capture.samples import Part, sample
from truestep.capture.script.models import Models, part_in, weights_of
from truestep.errors import Unsupported
from truestep.stack_view import StackStep


@dataclass(frozen=True)
class Holding:
    weight: Tensor
    holder: Tensor
    """The optimizer's tensor: the weight itself, its master, or a flat run of several."""
    part: Part
    group: int


class Holdings:
    def __init__(self, models: Models, trained: Container[str]) -> None:
        self._models, self._trained = models, trained
        self._working: dict[str, str] = {}
        """By each master's name, that of the model's weight, where masters are kept by hand."""

    def of(self, optimizer: Optimizer, stack: StackStep | None) -> dict[str, Holding]:
        groups = optimizer.param_groups
        places = {id(holder): n for n, group in enumerate(groups) for holder in group["params"]}
        found, name_of = {}, self._models.name_of
        weights = functools.lru_cache(maxsize=None)(lambda: dict(self._models.weights()))
        for share in stack.shares if stack else ():
            own = Holding(
                share.weight, share.holder, part_in(share), places.get(id(share.holder), 0)
            )
            found[name_of(share.weight) or ""] = own
        for holder in () if stack else weights_of(optimizer):
            if members := self._models.members(holder):
                for name, member in members.items():
                    found[name] = Holding(holder, holder, member.part, places[id(holder)])
            elif hasattr(holder, "_fsdp_flattened") or type(holder).__name__ == "FlatParameter":
                raise Unsupported("the flat shards of this FSDP are not followed")
            else:
                weight = self._weight_for(holder, weights)
                own = Holding(weight, holder, part_of(holder), places[id(holder)])
                found[name_of(weight) or ""] = own
        return found

    def _weight_for(self, holder: Tensor, weights: Callable[[], dict[str, Tensor]]) -> Tensor:
        name = self._models.name_of(holder) or ""
        is_loose = name.startswith(":") and name not in self._trained and holder.grad is not None
        if is_loose and name not in self._working:
            taken = set(self._working.values())
            values = sample(holder)
            for other, weight in weights().items():
                is_free = other in self._trained and other not in taken
                is_alike = is_free and weight.shape == holder.shape
                if is_alike and torch.equal(values.to(weight.dtype), sample(weight)):
                    self._working[name] = other
                    break
        return weights().get(self._working[name], holder) if name in self._working else holder
