"""The tensors of a pass that is being recorded: their slots, and the copies that are kept."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Container, Optional

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from truestep.capture.tape.format import Leaf

NameOf = Callable[[Tensor], Optional[str]]
"""A parameter's name. It is asked at the moment of use, since sharding swaps parameters."""


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def storage_of(tensor: Tensor) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except NotImplementedError:  # a sparse tensor, or a wrapper of `torch.func`
        return id(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values lie in its own memory. A class that only wraps functions counts."""
    own = type(tensor).__torch_dispatch__
    wraps = own is not Tensor.__torch_dispatch__ and type(tensor) is not nn.Parameter
    wraps |= torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (wraps or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized)


class Slots:
    """A pass's slots. They keep no computed tensor alive, so a device needs no more memory."""

    def __init__(self, name_of: NameOf) -> None:
        self._name_of = name_of
        self.storages: dict[int, int] = {}
        self.elements: dict[int, int] = {}
        """The number of elements, by storage."""
        self.stored: dict[str, Tensor] = {}
        self.leaves: list[Leaf] = []
        self.strides: dict[str, tuple[int, ...]] = {}
        self.with_history: set[int] = set()
        """Tensors from outside that have a gradient function, whose graph the tape lacks."""
        self.hookable: dict[int, Tensor] = {}
        """By slot, the leaves and the tensors that have been given a hook."""
        self._numbers = itertools.count()
        self._marks: dict[int, tuple[Any, Any]] = {}
        """By slot, weak references that keep a tensor's and its storage's address from reuse."""
        self._detached: dict[int, dict[int, int]] = {}
        """By storage, the slot from which each slot was detached."""
        self._slots: dict[int, int] = {}
        self._outside: dict[int, list[int]] = {}
        """By storage, the addresses of the tensors that came from outside."""

    def find(self, tensor: Tensor) -> int | None:
        return self._slots.get(tensor._cdata)

    def is_computed(self, tensor: Tensor) -> bool:
        return tensor._cdata in self._slots and storage_of(tensor) not in self._outside

    def output(self, tensor: Tensor) -> int:
        """The slot of a result. A tensor that is changed in place keeps its slot."""
        if tensor._cdata not in self._slots:
            slot = self._slots[tensor._cdata] = next(self._numbers)
            memory = StorageWeakRef(tensor.untyped_storage()) if is_plain(tensor) else tensor
            self._marks[slot] = torch._C._WeakTensorRef(tensor), memory  # type: ignore[attr-defined]
            self.storages[slot] = storage_of(tensor)
            self.elements.setdefault(self.storages[slot], tensor.numel())
        return self._slots[tensor._cdata]

    def input(self, tensor: Tensor) -> int:
        if (slot := self.find(tensor)) is not None:
            # Autograd detaches what it saves, and gives it its history back for a double backward.
            origins = self._detached.get(self.storages[slot], {})
            while slot in origins and tensor.grad_fn is not None:
                slot = origins[slot]
            return slot
        slot = self.output(tensor)
        self._outside.setdefault(self.storages[slot], []).append(tensor._cdata)
        if not tensor.is_contiguous():
            self.strides[str(slot)] = tuple(tensor.stride())
        if name := self._name_of(tensor):
            dtype = str(tensor.dtype).rpartition(".")[2]
            self.leaves.append(Leaf(slot, name, dtype, tensor.requires_grad))
            self.hookable[slot] = tensor
        else:
            self.with_history.update([slot] * (tensor.grad_fn is not None))
            self.stored[f"given/{slot}"] = copy_of(tensor)
        return slot

    def detached(self, slot: int, origin: int) -> None:
        if slot != origin:
            self._detached.setdefault(self.storages[slot], {})[slot] = origin

    def changed(self, tensor: Tensor) -> None:
        """Note a write to a tensor, which can give a detached one a history of its own."""
        self._detached.pop(storage_of(tensor), None)

    def changed_unseen(self, tensor: Tensor, weights_too: bool = False) -> None:
        """Note an untaped write to a tensor from outside, so that its next use is a new one."""
        if addresses := self._outside.get(storage_of(tensor)):
            named = set() if weights_too else {leaf.slot for leaf in self.leaves}
            for address in addresses:
                if self._slots.get(address) not in named:
                    self._slots.pop(address, None)

    def forget(self, tensor: Tensor) -> None:
        """Forget a tensor's slot, so that its next use takes its values as they then are."""
        self._slots.pop(tensor._cdata, None)

    def pin(self, tensor: Tensor) -> str:
        name = f"pin/{next(self._numbers)}"
        self.stored[name] = copy_of(tensor)
        return name

    def alive(self, among: Container[int]) -> list[int]:
        known = self._slots.values()
        return [slot for slot in known if slot in among and not self._marks[slot][0].expired()]

    def keep_only(self, known: Container[int], used: Container[int], names: Container[str]) -> None:
        """Keep only the slots `used` and the stored tensors in `names`.

        Any tensor but those `known` counts as new when it is next used.
        """
        self._slots = {address: slot for address, slot in self._slots.items() if slot in known}
        self._marks = {slot: mark for slot, mark in self._marks.items() if slot in used}
        self.storages = {slot: self.storages[slot] for slot in self._marks}
        self.elements = {storage: self.elements[storage] for storage in self.storages.values()}
        self.hookable = {slot: t for slot, t in self.hookable.items() if slot in used}
        self.leaves = [leaf for leaf in self.leaves if leaf.slot in used]
        self.strides = {slot: own for slot, own in self.strides.items() if int(slot) in used}
        self._outside = {storage: [] for storage in self._outside if storage in self.elements}
        self._detached = {}
        for name in [name for name in self.stored if name not in names]:
            del self.stored[name]
