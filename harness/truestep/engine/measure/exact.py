"""Comparisons that leave no room for rounding."""

from __future__ import annotations

from typing import Sequence, Tuple

import torch
from torch import Tensor

from truestep.engine.measure.floors import distance, norm
from truestep.findings import Finding
from truestep.toolkit import DTYPES

Where = Tuple[str, int, str]
"""A finding's stage, step and tensor."""


def identical(one: Tensor, other: Tensor) -> bool:
    if one.dtype != other.dtype:
        one, other = one.double(), other.double()
    return one.shape == other.shape and torch.equal(one, other)


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Unlike `identical`, it holds for NaN, and for types that torch cannot compare."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    dense = (torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()) for t in (one, other))
    return torch.equal(*(t.reshape(-1).view(torch.uint8) for t in dense))


def rounded_to(pairs: Sequence[tuple[Tensor, Tensor]]) -> str | None:
    """The 16-bit type through which the second tensor of each pair became the first."""
    for name in ("bf16", "fp16"):
        if all(identical(shown, right.to(DTYPES[name])) for shown, right in pairs):
            return name
    return None


def unequal(
    where: Where, actual: Tensor, right: Tensor, kind: str, rank: int | None = None, other: str = ""
) -> Finding | None:
    """A finding of `kind` if the tensors differ. Its words may name an `other` tensor."""
    if identical(actual, right):
        return None
    if actual.shape != right.shape:
        found, shape = tuple(actual.shape), tuple(right.shape)
        return Finding.of("wrong_shape", where, rank=rank, found=found, right=shape)
    if not torch.isfinite(actual.double()).all():
        return Finding.of("not_finite", where, rank=rank)
    size = norm(right.double())
    error = distance(actual, right) / size if size else None
    return Finding.of(kind, where, error=error, limit=0.0, rank=rank, other=other)
