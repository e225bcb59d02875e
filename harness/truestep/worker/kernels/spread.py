"""How far the results of repeated work lie from the first, measured where they are."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from truestep.engine.measure.floors import FLOAT32_EPSILON

_FURTHER = 2
_FAR, _ROUNDINGS = 8, 16


class Spread:
    """Equal bits cost one comparison. Of the other results, only a new furthest is worth judging.

    If that one is right, so are the nearer ones: a kernel that varies within rounding is judged a
    few times, however often it is repeated.
    """

    def __init__(self, first: Sequence[Tensor]) -> None:
        self._first, self.tries = first, 1
        self._furthest = torch.zeros(len(first), dtype=torch.float64)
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
        """How many results stand out. It may be the first that does."""
        if not self._distances:
            return 0
        same = torch.zeros(self.tries - self.differing, len(self._first), dtype=torch.float64)
        distances = torch.cat([same, torch.stack(self._distances)]).nan_to_num()
        off = (distances - distances.median(0).values).abs()
        is_far = (off > _FAR * off.median(0).values + _ROUNDINGS * FLOAT32_EPSILON).any(1)
        # Among noisy results the first always stands out, since it is no way off itself.
        return int(is_far[1:].sum()) or int(is_far[0])


def _distance(result: Tensor, first: Tensor) -> float:
    """The largest difference, relative to the largest element: one wrong element must show."""
    if result.shape != first.shape:
        return torch.inf
    if torch.equal(result, first):
        return 0.0
    wide = torch.complex128 if first.is_complex() else torch.float64
    result, first = (tensor.detach().cpu().to(wide) for tensor in (result, first))
    is_same = (result == first) | (result.isnan() & first.isnan())
    off = (result - first).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
    return float(off.max()) / (float(first.abs().nan_to_num(0, 0).max()) or 1.0)
