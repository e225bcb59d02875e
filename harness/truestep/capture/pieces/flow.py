"""Which trained weights each tensor depends on, whether or not a gradient can get back to them."""

from __future__ import annotations

from typing import Container, Iterable, Sequence

from torch import Tensor

from truestep.capture.tape.slots import NameOf, storage_of
from truestep.protocol.observed import Lost

WITHOUT_GRADIENTS = 1
"""The bit of a tensor that was computed from trained weights while gradients were off."""


class Flow:
    """A set of weights is a whole number, with a bit for each in the order of their first use."""

    def __init__(self, name_of: NameOf) -> None:
        self._name_of = name_of
        self._bits: dict[str, int] = {}
        self._sets: dict[int, int] = {}
        """By storage, the weights that went into it."""
        self.with_gradients = 0
        """The weights that have been read while gradients were on."""
        self.cut_off = 0
        """The weights inside a reentrant recompute that autograd will never run again."""

    def own(self, tensor: Tensor) -> int:
        """The bit of a trained weight, and 0 for any other tensor."""
        if tensor.requires_grad and (name := self._name_of(tensor)):
            return self._bits.setdefault(name, 2 << len(self._bits))
        return 0

    def behind(self, tensors: Iterable[Tensor]) -> int:
        found = 0
        for tensor in tensors:
            found |= self._sets.get(storage_of(tensor), 0)
        return found

    def made(self, tensors: Iterable[Tensor], weights: int) -> None:
        for tensor in tensors:
            if weights and (tensor.is_floating_point() or tensor.is_complex()):
                self._sets[storage_of(tensor)] = weights
            else:  # its address may be that of a freed tensor
                self._sets.pop(storage_of(tensor), None)

    def names(self, weights: int) -> list[str]:
        return [name for name, bit in self._bits.items() if bit & weights]

    def lost(self, behind_the_loss: int, given: Container[str]) -> Sequence[Lost]:
        """The weights that a loss depends on, but for those that were `given` a gradient."""
        found, has_earlier = [], False
        for name in self.names(behind_the_loss):
            if name in given:
                has_earlier = True
            else:
                bit = self._bits[name]
                is_detached, is_cut_off = bool(bit & self.with_gradients), bool(bit & self.cut_off)
                found.append(Lost(name, has_earlier, is_detached, is_cut_off))
        return found

    def clear(self) -> None:
        self._sets, self.cut_off = {}, 0
