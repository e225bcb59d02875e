"""The term behind a function that computes a loss, whose own operators are not in the graph."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.capture.pieces.functions import FunctionMark
from truestep.capture.pieces.piece import Piece

_NEAR = 0.15
"""How far smoothing, a cap on the logits or a z-loss may take a loss from plain cross entropy."""
_LOGITS_AT_ONCE = 1 << 23
_BY_TARGETS, _BY_NOTHING, _BY_ROWS = "targets", "nothing", "rows"


def token_targets(mark: FunctionMark, place: int) -> Tensor | None:
    """The targets, if this result is a loss or a log-probability for each of them."""
    result = mark.results[place].flatten()
    targets = next((t for t in mark.whole_numbers if t.numel() == len(result)), None)
    return targets if (result >= 0).all() or (result <= 0).all() else None


def token_weights(mark: FunctionMark, place: int, gradient: Tensor) -> Tensor | None:
    if (targets := token_targets(mark, place)) is None:
        return None
    sign = -1 if (mark.results[place] < 0).any() else 1
    return (sign * gradient.flatten() * (targets.flatten() >= 0)).cpu().double()


class FusedLosses:
    """What each function that gives one number divides by, learnt from its first call."""

    def __init__(self) -> None:
        self._divisors: dict[Hashable, tuple[str | int, int]] = {}
        """How its sum is divided, as a word or the place of a number, and which its targets are."""

    def learn(self, mark: FunctionMark, place: int) -> bool:
        if mark.code not in self._divisors and (piece := mark.piece) and piece.again:
            found = _by_cross_entropy(mark, piece, float(mark.results[place]))
            if not (found or piece.must_wait):
                found = _by_doubling(piece, float(mark.results[place]))
            if found:
                self._divisors[mark.code] = found
        return mark.code in self._divisors

    def targets(self, mark: FunctionMark, result: int) -> Tensor | None:
        """The targets behind this result, if it is known to be a cross entropy."""
        if mark.results[result].numel() > 1:
            return token_targets(mark, result)
        how, place = self._divisors.get(mark.code, (_BY_ROWS, 0))
        return None if how == _BY_ROWS else mark.whole_numbers[place]

    def measure(self, mark: FunctionMark, gradient: Tensor) -> dict[str, Any]:
        """The fields of the function's `Term`."""
        how, place = self._divisors[mark.code]
        epsilon, weight = torch.finfo(gradient.dtype).eps, float(gradient)
        if how == _BY_ROWS:
            return {"kind": "mean", "total": weight, "epsilon": epsilon}
        targets = mark.whole_numbers[place]
        count = int((targets >= 0).sum())
        divisor = mark.numbers[how] if isinstance(how, int) else count if how == _BY_TARGETS else 1
        figures = {"count": count, "positions": targets.numel(), "epsilon": epsilon}
        total = weight * count / divisor if divisor else math.nan
        return {"kind": "softmax", "total": total, "has_labels": True, **figures}


def _by_cross_entropy(
    mark: FunctionMark, piece: Piece, loss: float
) -> tuple[str | int, int] | None:
    """Find the divisor that makes the loss of a sum of cross entropies of the call's inputs."""
    floats = [t for t in piece.inputs.values() if t.is_floating_point() and t.ndim > 1]
    for place, targets in enumerate(mark.whole_numbers):
        for rows in (t for t in floats if t.shape[:-1].numel() == targets.numel()):
            heads = [t for t in floats if t is not rows and t.shape[1:] == rows.shape[-1:]]
            for head in (*heads, None):
                if not (total := _cross_entropy(rows, head, targets.flatten().long())):
                    continue
                divisors: dict[str | int, float] = {
                    **{n: number for n, number in enumerate(mark.numbers) if number > 1},
                    _BY_TARGETS: int((targets >= 0).sum()),
                    _BY_NOTHING: 1,
                }
                how = min(divisors, key=lambda how: abs(divisors[how] * loss - total))
                if math.isclose(divisors[how] * loss, total, rel_tol=_NEAR):
                    return how, place
    return None


def _cross_entropy(rows: Tensor, head: Tensor | None, targets: Tensor) -> float:
    classes = rows.shape[-1] if head is None else len(head)
    if int(targets.max()) >= classes:
        return 0.0
    total, length = 0.0, max(1, _LOGITS_AT_ONCE // classes)
    for own, right in zip(rows.flatten(0, -2).split(length), targets.clamp(min=-1).split(length)):
        logits = own if head is None else own.to(head) @ head.T
        total += float(F.cross_entropy(logits.float(), right, ignore_index=-1, reduction="sum"))
    return total


def _by_doubling(piece: Piece, loss: float) -> tuple[str, int] | None:
    """Find that the loss is a mean, since it stays the same when each row is given twice."""
    assert piece.again is not None
    inputs = {name: tensor for name, tensor in piece.inputs.items() if tensor.ndim}
    for rows in dict.fromkeys(map(len, inputs.values())):
        twice = {name: torch.cat([t, t]) for name, t in inputs.items() if len(t) == rows}
        with contextlib.suppress(Exception):  # these were not its rows
            results = [float(own) for own in piece.again(twice) if own.numel() == 1]
            if loss and any(math.isclose(own, loss, rel_tol=0.02) for own in results):
                return _BY_ROWS, 0
    return None
