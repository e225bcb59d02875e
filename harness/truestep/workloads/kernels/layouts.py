"""Laying an example's tensors out on a device, each within a larger buffer of known values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from truestep.capture.tape.arguments import is_inexact
from truestep.protocol.tensorfile import bytes_of

_AFTER = 67
"""Elements behind each tensor: more than a vector holds."""
_PATTERN = (-2.71875, 0.40625)
"""What lies around a tensor that is written. Hardly a function leaves both as they are."""


@dataclass(frozen=True)
class Placed:
    tensor: Tensor
    memory: Tensor
    before: Tensor
    """The memory as it was given, on the CPU."""
    view: tuple[Sequence[int], Sequence[int], int]

    def strays(self) -> int:
        """How many elements around the tensor have changed."""
        # In numpy, since the kernels on trial may be the CPU's.
        now, before = (bytes_of(own).reshape(len(own), -1) for own in (self.memory, self.before))
        changed, (shape, strides, offset) = (now != before).any(1), self.view
        as_strided(changed[offset:], shape, strides)[...] = False
        return int(changed.sum())


def layout_of(layout: str, place: int, count: int) -> str:
    """One operand's layout. Kernels often take all operands to lie alike, so some differ."""
    only = {
        "transposed": place == 0,
        "others_transposed": place > 0,
        "expanded": place == count - 1,
    }
    return layout.replace("others_", "") if only.get(layout, True) else "contiguous"


def placed(values: Tensor, layout: str, device: torch.device, is_written: bool) -> Placed:
    """A copy on the device. NaN lies around one that is only read, to show a read beyond it."""
    shape = values.shape
    strides, offset = _strides(shape, layout)
    size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides)) + _AFTER
    # A whole number may be an index, and 1 is nearly always a valid one.
    before = torch.full((size,), math.nan if is_inexact(values) else 1, dtype=values.dtype)
    if is_written and is_inexact(values):
        before[::2], before[1::2] = _PATTERN
    once = tuple(slice(None if stride else 1) for stride in strides)
    before.as_strided(shape, strides, offset)[once] = values[once]
    memory = before.to(device, copy=is_written)
    view = shape, strides, offset
    return Placed(memory.as_strided(*view).detach(), memory, before, view)


def _strides(shape: Sequence[int], layout: str) -> tuple[list[int], int]:
    """The strides and the offset. Only a sliced tensor begins where no vector is aligned."""
    order, gap = list(range(len(shape)))[::-1], 3 * (layout == "sliced")
    if layout == "transposed":
        order.reverse()
    elif layout == "channels_last" and len(shape) in (4, 5):
        order = [1, *order[:-2], 0]
    elif layout == "expanded":
        order = order[:-1]
    strides, stride = [0] * len(shape), 2 if gap else 1
    for dim in order:
        strides[dim], stride = stride, stride * max(1, shape[dim]) + gap
    return strides, gap
