"""The verdict on what the random operators drew, and which of them is to blame."""

from __future__ import annotations

import dataclasses
import math
from typing import Mapping, NamedTuple

from torch import Tensor

from truestep.engine.measure.chance import Tested, try_draws
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers.draws import draws_in
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.operators import Tried, tally
from truestep.protocol.chance import DRAWS, DrawLog
from truestep.workloads.kernels.drawing import Drawing
from truestep.workloads.kernels.random_calls import DRAWINGS

_CONTROLS = {
    "seed": "a seed",
    "state": "a restored state",
    "generator": "a generator of their own",
}
_LAYOUTS = {"large": "on a large tensor", "tiny": "in many small calls"}
_LEAST_FOR_A_GENERATOR = 5


class _JudgedDraws(NamedTuple):
    place: int
    drawing: Drawing
    worst: Tested

    @property
    def is_wrong(self) -> bool:
        return not self.worst.excess <= 1


def judge_draws(cpu: CpuModel) -> Verdict:
    log, tensors = draws_in(cpu.trace)
    verdict, judged = Verdict(), []
    for place, drawn in enumerate(log.drawn):
        if (drawing := DRAWINGS.get(drawn.key)) is None:  # another release made this call
            continue
        if drawn.status:
            _set_aside(verdict, drawing, drawn.status, drawn.reason)
        else:
            judged.append(
                _JudgedDraws(place, drawing, _worst(tensors.section(str(place)), drawing))
            )
    if not judged:
        why = next(iter(verdict.operators_not_judged.values()), "it knows none of these calls")
        raise Unsupported(f"no random operator could be judged, since {why}")
    _blame(verdict, judged, log)
    if lacking := [words for name, words in _CONTROLS.items() if name not in log.controls]:
        verdict.note(
            f"random operators were not tried with {' or '.join(lacking)}, which torch does not "
            f"offer for the device {log.device}"
        )
    verdict.tried = tally(verdict.tried)
    return verdict


def _worst(draws: Mapping[str, Tensor], drawing: Drawing) -> Tested:
    """The first test that fails, or else the one that came closest."""
    passed = []
    for tested in try_draws(dict(draws), drawing.law, drawing.dtype):
        if not tested.excess <= 1:
            return tested
        passed.append(tested)
    return max(passed, key=lambda tested: tested.excess)


def _set_aside(verdict: Verdict, drawing: Drawing, status: str, reason: str) -> None:
    verdict.operators_not_judged.setdefault(drawing.operator, reason)
    verdict.tried.append(Tried(drawing.operator, drawing.dtype, status, reason=reason))


def _blame(verdict: Verdict, judged: list[_JudgedDraws], log: DrawLog) -> None:
    """Give a finding to each wrong operator that does not merely go through another."""
    wrong = [own for own in judged if own.is_wrong]
    parts: dict[str, set[str]] = {own.drawing.operator: set() for own in wrong}
    for own in wrong:
        parts[own.drawing.operator].update(log.parts.get(own.drawing.call, ()))
    order = list(parts)

    def source(drawing: Drawing) -> str:
        name = drawing.operator
        found = [part for part in order if part in log.parts.get(drawing.call, ())]
        # Of two that go through each other, the earlier in the table is the more basic.
        found = [p for p in found if name not in parts[p] or order.index(p) < order.index(name)]
        return min(found, key=lambda part: len(parts[part] & parts.keys()), default="")

    generator = _shared_fault(judged)
    findings: dict[str, Finding] = {}
    for own in judged:
        name, dtype, layout = own.drawing.operator, own.drawing.dtype, own.drawing.layout
        if own.is_wrong and generator and name != generator.drawing.operator:
            _set_aside(verdict, own.drawing, "not_judged", "the device's generator is wrong")
        elif own.is_wrong and not generator and (part := source(own.drawing)):
            _set_aside(verdict, own.drawing, "not_judged", f"it is built on {part}, which is wrong")
        else:
            verdict.judged += 1
            verdict.operators[name] = verdict.operators.get(name, 0) + 1
            worst = own.worst.excess if math.isfinite(own.worst.excess) else None
            status = "wrong" if own.is_wrong else "right"
            shown = "contiguous" if layout == "tiny" else layout
            verdict.tried.append(Tried(name, dtype, status, "eager", 1, worst, (shown,)))
            if own.is_wrong:
                findings.setdefault(name, _finding(own))
    verdict.findings = list(findings.values())
    if generator:
        count = len({own.drawing.operator for own in wrong})
        verdict.findings = [_finding(generator).because(cause("wrong_generator", count=count))]


def _shared_fault(judged: list[_JudgedDraws]) -> _JudgedDraws | None:
    """The first fault, if every operator that was put to that test fails it."""
    first = next((own for own in judged if own.is_wrong), None)
    if first is None:
        return None
    tried = [own for own in judged if first.worst.test != "generator" or "**g" in own.drawing.call]
    failing = {
        own.drawing.operator for own in tried if own.is_wrong and own.worst.test == first.worst.test
    }
    is_everywhere = failing == {own.drawing.operator for own in tried}
    return first if is_everywhere and len(failing) >= _LEAST_FOR_A_GENERATOR else None


def _finding(own: _JudgedDraws) -> Finding:
    name, layout = own.drawing.operator, own.drawing.layout
    finding = Finding.of(
        "wrong_draws",
        ("operator", 1, name),
        dtype=own.drawing.dtype,
        layout=_LAYOUTS.get(layout, f"on a {layout} tensor"),
        what=own.worst.words,
    )
    finding = dataclasses.replace(finding, operator=name, call=f"{DRAWS}#{own.place}")
    return finding.because(cause("wrong_kernel", operator=name, evidence=""))
