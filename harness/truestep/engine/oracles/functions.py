"""Holding each custom `autograd.Function` on a tape to the derivative of its own forward pass."""

from __future__ import annotations

import dataclasses
import math
from typing import Mapping, Tuple

import torch

from truestep.capture.tape.recorder import draws_inside
from truestep.engine.measure.floors import BEYOND_REACH, Gauge, distance, norm, report, settle
from truestep.engine.oracles.tape import Replay, Result
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause

_HOOKS = ("BackwardHookFunction",)
"""How torch runs a module's backward hooks, which change gradients on purpose."""
_Place = Tuple[int, int]
"""A span, and the slot of one of its inputs."""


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
    harmless = _cancelled(replay, wrong, differences)
    for (number, _), gauge in wrong.items():
        if spans[number].leaks:
            replay.opaque.add(number)
        elif gauge.name in harmless:
            verdict.note(
                f"the backward pass of {gauge.name} is not the derivative of its forward pass, but "
                "the difference cancels before it reaches a parameter"
            )
        else:
            replay.cut.add(number)
            if gauge.name not in _HOOKS:
                report(verdict, _finding(gauge))
    for name in dict.fromkeys(spans[number].name for number in sorted(replay.opaque)):
        verdict.note(not_replayed(name))
        verdict.backward_not_judged += [not_replayed(name)] * (not draws_inside(name))
    return replay.run() if wrong else exact


def not_replayed(name: str) -> str:
    return f"the backward pass of {name} is not judged, since its forward pass cannot be replayed"


def _cancelled(
    replay: Replay, wrong: Mapping[_Place, Gauge], differences: Mapping[_Place, torch.Tensor]
) -> set[str]:
    """Functions whose error moves no parameter's gradient more than their rounding may.

    Reformer's swaps the gradients of two halves, which are copies of one tensor.
    """
    generator, names = torch.Generator().manual_seed(0), set()
    for name in {gauge.name for gauge in wrong.values()}.difference(_HOOKS):
        own = {place: gauge for place, gauge in wrong.items() if gauge.name == name}
        if not all(math.inf > gauge.error > BEYOND_REACH * gauge.limit for gauge in own.values()):
            continue
        errors, rounding = {place: differences[place] for place in own}, {}
        for place, error in errors.items():
            signs = 2 * torch.randint(2, error.shape, generator=generator) - 1
            rounding[place] = error * signs * own[place].limit / own[place].error
        done, allowed = replay.effect_of(errors), replay.effect_of(rounding)
        if any(map(norm, allowed.values())) and all(
            norm(done[n]) <= norm(allowed[n]) for n in done
        ):
            names.add(name)
    return names


def _finding(gauge: Gauge) -> Finding:
    measured = gauge.finding()
    finding = Finding.of("not_the_derivative", (gauge.stage, gauge.step, gauge.name))
    finding = dataclasses.replace(
        finding, error=measured.error, limit=measured.limit, factor=measured.factor
    )
    return finding.because(cause("own_backward", function=gauge.name))
