"""The tensors of a pass that is being recorded: their slots, and the copies that are kept."""

from __future__ import annotations

from typing import Callable, Optional

import torch
from torch import Tensor

from truestep.tape.format import Leaf

NameOf = Callable[[Tensor], Optional[str]]
"""A parameter's name. It is asked at the moment of use, since sharding swaps parameters."""


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class Slots:
    def __init__(self, name_of: NameOf) -> None:
        self._name_of = name_of
        self.held: list[Tensor] = []
        """By slot. Holding a tensor keeps its `id` from being used again."""
        self.storages: list[int] = []
        self.stored: dict[str, Tensor] = {}
        self.leaves: list[Leaf] = []
        self.strides: dict[str, tuple[int, ...]] = {}
        self.has_history = False
        """A tensor from outside has a gradient function, so the tape lacks part of the graph."""
        self._detached: dict[int, dict[int, int]] = {}
        """By storage, the slot from which each slot was detached."""
        self._slots: dict[int, int] = {}
        self._outside: dict[int, list[int]] = {}
        """By storage, the slots that hold what came from outside."""

    def find(self, tensor: Tensor) -> int | None:
        return self._slots.get(id(tensor))

    def is_computed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._slots and storage_of(tensor) not in self._outside

    def output(self, tensor: Tensor) -> int:
        """A tensor that is changed in place keeps its slot."""
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = len(self.held)
            self.held.append(tensor)
            self.storages.append(storage_of(tensor))
        return self._slots[id(tensor)]

    def input(self, tensor: Tensor) -> int:
        if (slot := self.find(tensor)) is not None:
            # Autograd detaches what it saves, and gives it its history back for a double backward.
            origins = self._detached.get(self.storages[slot], {})
            while slot in origins and tensor.grad_fn is not None:
                slot = origins[slot]
            return slot
        slot = self.output(tensor)
        self._outside.setdefault(self.storages[slot], []).append(slot)
        if not tensor.is_contiguous():
            self.strides[str(slot)] = tuple(tensor.stride())
        if name := self._name_of(tensor):
            dtype = str(tensor.dtype).rpartition(".")[2]
            self.leaves.append(Leaf(slot, name, dtype, tensor.requires_grad))
        else:
            self.has_history |= tensor.grad_fn is not None
            self.stored[f"given/{slot}"] = copy_of(tensor)
        return slot

    def detached(self, slot: int, origin: int) -> None:
        if slot != origin:
            self._detached.setdefault(self.storages[slot], {})[slot] = origin

    def changed(self, tensor: Tensor) -> None:
        """A write can give a detached tensor a history of its own."""
        self._detached.pop(storage_of(tensor), None)

    def changed_unseen(self, tensor: Tensor) -> None:
        """What came from outside has been written to off the tape, so its next use is a new one."""
        named = {leaf.slot for leaf in self.leaves}
        for slot in self._outside.get(storage_of(tensor), ()):
            if slot not in named and self.find(self.held[slot]) == slot:
                del self._slots[id(self.held[slot])]

    def pin(self, tensor: Tensor) -> str:
        name = f"pin/{len(self.stored)}"
        self.stored[name] = copy_of(tensor)
        return name
