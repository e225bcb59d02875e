"""Holding each custom `autograd.Function` on a tape to the derivative of its own forward pass."""

from __future__ import annotations

import dataclasses

import torch

from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.reference.floors import Gauge, distance, report, settle
from truestep.tape.replay import Replay, Result

_HOOKS = ("BackwardHookFunction",)
"""How torch runs a module's backward hooks, which change gradients on purpose."""


def judge_functions(
    verdict: Verdict, replay: Replay, step: int, nudge: float, smooth: bool
) -> Result:
    """Report those that differ, and cut the tape at them so that the rest can still be judged.

    Returns the exact replay, with those cuts.
    """
    exact, spans = replay.run(derivatives=True), replay.tape.spans
    gauges = {}
    for (number, slot), right in exact.derivatives.items():
        given = replay.tensors.get(f"span/{number}/to/{slot}", torch.zeros_like(right))
        if torch.isfinite(right).all():
            gauges[number, slot] = Gauge.measure("gradient", step, spans[number].name, given, right)

    def run_twin(twin: int) -> None:
        noisy = replay.run(twin, nudge, derivatives=True).derivatives
        for place in gauges.keys() & noisy.keys():
            gauges[place].widen(distance(noisy[place], exact.derivatives[place]))

    if any(gauge.over for gauge in gauges.values()):
        # Each by itself: that one function is plainly wrong says nothing of another.
        verdict.twins += settle(list(gauges.values()), run_twin, smooth, gives_up=False)
    for (number, _), gauge in gauges.items():
        if gauge.over and spans[number].leaks:
            replay.opaque.add(number)
        elif gauge.over:
            replay.cut.add(number)
            if gauge.name not in _HOOKS:
                report(verdict, _finding(gauge))
    for name in dict.fromkeys(spans[number].name for number in sorted(replay.opaque)):
        verdict.note(
            f"the backward pass of {name} is not judged, since its forward pass cannot be replayed"
        )
    return replay.run() if any(gauge.over for gauge in gauges.values()) else exact


def _finding(gauge: Gauge) -> Finding:
    measured = gauge.finding()
    finding = Finding.of("not_the_derivative", (gauge.stage, gauge.step, gauge.name))
    finding = dataclasses.replace(
        finding, error=measured.error, limit=measured.limit, factor=measured.factor
    )
    return finding.because(cause("own_backward", function=gauge.name))
