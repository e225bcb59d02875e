"""What must hold in every part of a pass, and needs no replay."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from typing import Collection, Iterator, Sequence

import torch

from truestep.capture.pieces.piece import Repeat
from truestep.engine.measure.floors import LEAST_FLOOR, MARGIN, norm
from truestep.findings import Finding
from truestep.findings.causes import cause
from truestep.protocol.observed import Lost

_GROWTH = 16
"""How much a kernel's variation from call to call may grow before the next sample."""
_TIPPED = 0.02
"""The share of a sample that such variation may change outright, by tipping a near tie."""
_LOSSY = 0.1
"""The most that a hook which compresses saved tensors is taken to lose on purpose."""
_MOST_WEIGHTS = 16
_CAUSES = {
    "saved": "saved_tensor_changed",
    "recomputed": "recompute_differs",
    "packed": "saved_tensor_hook",
    "handed": "handed_to_another",
}


def _error(repeat: Repeat, trims: bool) -> float:
    first, again = (t.cpu().flatten() for t in (repeat.first, repeat.again))
    if first.is_complex():
        first, again = torch.view_as_real(first).flatten(), torch.view_as_real(again).flatten()
    first, again = first.double(), again.double()
    is_same = (first == again) | (first.isnan() & again.isnan())
    off = (first - again).masked_fill(is_same, 0).abs().nan_to_num(math.inf, math.inf)
    if not repeat.first.is_floating_point() and not repeat.first.is_complex():
        off, first = off.clamp(max=1), torch.ones_like(first)
    off = off.sort().values[: len(off) - trims * math.ceil(_TIPPED * len(off))]
    return norm(off) / (norm(first.nan_to_num(0, 0, 0)) or norm(again.nan_to_num(0, 0, 0)) or 1.0)


def judge_repeats(repeats: Sequence[Repeat], step: int) -> Iterator[tuple[Finding, bool]]:
    """The findings for the first tensor of each way that is off, and whether it may be meant.

    A kernel that varies from call to call begins with one rounding, and a fault with more.
    """
    noise, failed = 0.0, set()
    for repeat in sorted(repeats, key=lambda repeat: repeat.order):
        limit = max(repeat.arithmetic.epsilon, MARGIN * LEAST_FLOOR)
        if repeat.way == "handed":  # a whole model lies between, on other kernels and splits
            limit *= _GROWTH
        if repeat.way != "saved":
            limit = max(limit, min(_GROWTH * noise, _LOSSY))
        error = _error(repeat, trims=noise > 0 and repeat.way != "saved")
        if error <= limit:
            noise = max(noise, _error(repeat, trims=False) * (error > 0), error)
        elif repeat.way not in failed:
            failed.add(repeat.way)
            is_meant = repeat.way == "packed" and error < _LOSSY
            yield from ((finding, is_meant) for finding in _findings(repeat, step, error))


def _findings(repeat: Repeat, step: int, error: float) -> Iterator[Finding]:
    off = f"{error:.2%}" if math.isfinite(error) else "a NaN or an infinity"
    why = cause(_CAUSES[repeat.way], off=off)
    for name in repeat.weights[-_MOST_WEIGHTS:] or [repeat.place.module or "the model"]:
        finding = Finding.of("unlike_its_forward", ("gradient", step, name))
        module, line = repeat.place
        yield dataclasses.replace(finding, module=module, line=line).because(why)


def judge_lost(
    lost: Sequence[Lost], trained: Collection[str], step: int
) -> Iterator[tuple[Finding, bool]]:
    """The weights that a loss depends on and never trains, and whether that may be meant.

    A whole part that is cut off at its end or under `torch.no_grad` is taken to be frozen so. One
    layer among trained ones of its kind is never meant.
    """

    def kind(name: str) -> str:
        return re.sub(r"\b\d+\b", "", name)

    lost = [own for own in lost if own.name not in trained]
    kinds = collections.Counter(map(kind, trained))
    lost_kinds = collections.Counter(kind(own.name) for own in lost)
    for own in lost:
        where, others = ("gradient", step, own.name), kinds[kind(own.name)]
        is_sure = own.follows_a_trained_one and others > lost_kinds[kind(own.name)]
        # The layers of a plain sequence have one kind of name, whatever each of them is.
        splits_a_stack = others and re.search(r"\b\d+\.[a-z]\w*\.", own.name)
        if own.is_in_a_recompute:
            finding = Finding.of("unlike_its_forward", where)
            yield finding.because(cause("recompute_loses_gradients")), False
        elif is_sure or (own.is_detached and (own.follows_a_trained_one or splits_a_stack)):
            yield Finding.of("cut_off", where).because(cause("detached")), not is_sure
