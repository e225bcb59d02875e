"""The shapes of a call's two operands, which autograd's graph does not keep."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

from torch import Tensor

from truestep.capture.tape.slots import is_plain

PAIRING = {"add", "sub", "mul", "div", "mse_loss", "smooth_l1_loss", "huber_loss"}


@dataclass(frozen=True)
class Operands:
    smaller: int
    """How many elements the smaller one has."""
    size: int = 0
    crossed: tuple[tuple[int, ...], ...] = ()
    """Their shapes, if each row of one meets each row of the other in a result of `size`."""


def operands_of(name: str, args: Sequence[Any]) -> Operands | None:
    """What matters of a call of one of `PAIRING`, if anything does."""
    pair = [own for own in args[:2] if isinstance(own, Tensor) and own.ndim and is_plain(own)]
    if len(pair) < 2 or not any(own.requires_grad for own in pair):
        return None
    one, other = map(_unexpanded, pair)
    smaller = min(math.prod(one), math.prod(other))
    long, others = (
        [(n - len(s), size) for n, size in enumerate(s) if size > 1] for s in (one, other)
    )
    # A ranking loss takes the differences of its own scores on purpose.
    is_ranking = name in ("add", "sub") and all(own.requires_grad for own in pair)
    is_alike = bool(long) and [size for _, size in long] == [size for _, size in others]
    if is_alike and long[0] != others[0] and long[1:] == others[1:] and not is_ranking:
        return Operands(smaller, smaller * long[0][1], (one, other))
    return Operands(smaller) if name == "mul" else None


def _unexpanded(tensor: Tensor) -> tuple[int, ...]:
    return tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride()))
