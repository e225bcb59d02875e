"""Holding each custom `autograd.Function` on a tape to the derivative of its own forward pass."""

from __future__ import annotations

import dataclasses
import math
from typing import Sequence

import torch
from torch import Tensor

from truestep.capture.tape.recorder import draws_inside
from truestep.engine.measure.floors import BEYOND_REACH, Gauge, distance, norm, report, settle
from truestep.engine.oracles.tape import Replay, Result
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause

_HOOKS = ("BackwardHookFunction",)
"""How torch runs a module's backward hooks, which change gradients on purpose."""
CANCELS = (
    "the backward pass of {} is not the derivative of its forward pass, but it only moves "
    "gradients between copies of one value"
)
_MOST_COPIES = 8


def judge_functions(
    verdict: Verdict, replay: Replay, step: int, nudge: float, smooth: bool
) -> Result:
    """Report the functions that differ, and cut the tape at them so that the rest can be judged.

    Returns the exact replay, with those cuts.
    """
    exact, spans = replay.run(derivatives=True), replay.tape.spans
    gauges, differences = {}, {}
    for (number, slot), right in exact.derivatives.items():
        given = replay.tensors.get(f"span/{number}/to/{slot}", torch.zeros_like(right))
        if torch.isfinite(right).all():
            gauges[number, slot] = Gauge.measure("gradient", step, spans[number].name, given, right)
            if gauges[number, slot].over:
                differences[number, slot] = given.to(right.dtype) - right

    def run_twin(twin: int) -> None:
        noisy = replay.run(twin, nudge, derivatives=True).derivatives
        for place in gauges.keys() & noisy.keys():
            gauges[place].widen(distance(noisy[place], exact.derivatives[place]))

    if any(gauge.over for gauge in gauges.values()):
        # Each by itself: that one function is plainly wrong says nothing of another.
        verdict.twins += settle(list(gauges.values()), run_twin, smooth, gives_up=False)
    wrong = {place: gauge for place, gauge in gauges.items() if gauge.over}
    for (number, _), gauge in wrong.items():
        own = [place for place in wrong if place[0] == number]
        errors = [(exact.points[at], differences[at], wrong[at].limit) for at in own]
        if spans[number].leaks:
            replay.opaque.add(number)
        elif cancels(errors):
            verdict.note(CANCELS.format(gauge.name))
        else:
            replay.cut.add(number)
            if gauge.name not in _HOOKS:
                report(verdict, not_the_derivative(gauge.finding()))
    for name in dict.fromkeys(spans[number].name for number in sorted(replay.opaque)):
        verdict.note(not_replayed(name))
        verdict.backward_not_judged += [not_replayed(name)] * (not draws_inside(name))
    return replay.run() if wrong else exact


def not_replayed(name: str) -> str:
    return f"the backward pass of {name} is not judged, since its forward pass cannot be replayed"


def cancels(errors: Sequence[tuple[Tensor, Tensor, float]]) -> bool:
    """Whether a function's errors add up to nothing over the copies of each value of its inputs.

    Each input comes with its error and its limit. Reformer's function swaps the gradients of two
    halves, which are copies of one tensor.
    """
    *columns, limits = zip(*errors)
    values, off = (torch.cat([t.flatten().cpu().double() for t in own]) for own in columns)
    limit = math.hypot(*limits)
    distinct, groups = values.unique(return_inverse=True)
    if len(values) > _MOST_COPIES * len(distinct) and len(distinct) < 256:
        return False  # errors may cancel by chance, as over a tensor of zeros
    return math.inf > norm(off) > BEYOND_REACH * limit and norm(groups.bincount(off)) <= limit


def not_the_derivative(measured: Finding) -> Finding:
    """A gauge's finding, as that of a function."""
    finding = Finding.of("not_the_derivative", (measured.stage, measured.step, measured.tensor))
    finding = dataclasses.replace(
        finding, error=measured.error, limit=measured.limit, factor=measured.factor
    )
    return finding.because(cause("own_backward", function=measured.tensor))
