"""How far the results of repeated work lie from the first, measured where they are."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from truestep.capture.tape.arguments import is_inexact
from truestep.engine.measure.floors import FLOAT32_EPSILON

_FURTHER, _FAR = 4, 8
_ROUNDING = 16 * FLOAT32_EPSILON
"""No limit is as narrow as this, so a result that is so near the first needs no judging."""


class Spread:
    """Equal bits cost one comparison. Of the other results, only a new furthest is worth judging.

    If that one is right, so are the nearer ones: a kernel that varies within rounding is judged a
    few times, however often it is repeated.
    """

    def __init__(self, first: Sequence[Tensor]) -> None:
        self._first, self.tries = first, 1
        self._furthest = torch.full((len(first),), _ROUNDING / _FURTHER, dtype=torch.float64)
        self._distances: list[Tensor] = []

    @property
    def differing(self) -> int:
        return len(self._distances)

    def add(self, result: Sequence[Tensor]) -> bool:
        """Count a result, and say whether any of its tensors is the furthest so far, by far."""
        self.tries += 1
        if len(result) != len(self._first):
            distances = torch.full_like(self._furthest, torch.inf)
        elif all(map(torch.equal, result, self._first)):
            return False
        else:
            distances = self._furthest.new_tensor(list(map(_distance, result, self._first)))
        if not distances.any():
            return False
        self._distances.append(distances)
        is_further = bool((distances > _FURTHER * self._furthest).any())
        if is_further:
            self._furthest = self._furthest.maximum(distances)
        return is_further

    def outliers(self) -> int:
        """How many of the later results lie much further from the first than most do."""
        if not self._distances:
            return 0
        same = torch.zeros(self.tries - 1 - self.differing, len(self._first), dtype=torch.float64)
        distances = torch.cat([same, torch.stack(self._distances)])
        return int((distances > _FAR * distances.median(0).values + _ROUNDING).any(1).sum())


def _distance(result: Tensor, first: Tensor) -> float:
    """The largest difference, relative to the largest element: one wrong element must show."""
    if result.shape != first.shape:
        return torch.inf
    if torch.equal(result, first):
        return 0.0
    if not is_inexact(first):
        return float((result.cpu() != first.cpu()).sum())
    wide = torch.complex128 if first.is_complex() else torch.float64
    result, first = (tensor.detach().cpu().to(wide) for tensor in (result, first))
    is_same = (result == first) | (result.isnan() & first.isnan())
    off = (result - first).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
    return float(off.max()) / (float(first.abs().nan_to_num(0, 0).max()) or 1.0)
