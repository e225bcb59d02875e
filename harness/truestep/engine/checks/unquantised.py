"""A quantised model's step against the unquantised model's, within the noise of its formats.

The rebuilt model runs the same library as the target, and so repeats whatever that gets wrong.
"""

from __future__ import annotations

import dataclasses
from typing import Callable, Mapping

import torch
from torch import Tensor

from truestep.engine.measure.floors import Gauge, distance, report, settle, tally
from truestep.engine.oracles.model import StepOutcome
from truestep.engine.oracles.taped import Oracle
from truestep.engine.oracles.unquantised import Unquantised
from truestep.findings import Verdict
from truestep.findings.kinds import KINDS

_KIND = "unlike_unquantised"
_JUDGED = "it is also held to the unquantised model, within the noise of its 8-bit formats"
_NOT_JUDGED = "it is not held to the unquantised model, since {}"


def judge_unquantised(
    verdict: Verdict,
    oracle: Oracle,
    shown: Mapping[str, Tensor],
    slack: Mapping[str, Tensor],
    clip_of: Callable[[StepOutcome], float],
) -> None:
    if oracle.is_taped:
        verdict.note(_NOT_JUDGED.format("a step with random draws is replayed from its tape"))
        return

    def gradients(twin: int | None) -> tuple[dict[str, Tensor], int]:
        with Unquantised(twin) as mode:
            outcome = oracle.outcome(twin)
        clip = clip_of(outcome)
        return {name: own * clip for name, own in outcome.gradients.items()}, mode.casts

    exact, casts = gradients(None)
    if not casts:
        verdict.note(_NOT_JUDGED.format("no scale was seen to lead to its casts"))
        return
    failed = {finding.tensor for finding in verdict.findings if finding.stage == "gradient"}
    gauges = [
        Gauge.measure("gradient", oracle.step.number, name, shown[name], own, slack=slack.get(name))
        for name, own in exact.items()
        if name in shown and name not in failed and own.any()
    ]

    def run_twin(twin: int) -> None:
        noisy = gradients(twin)[0]
        for gauge in gauges:
            gauge.widen(distance(noisy.get(gauge.name, torch.zeros(())), exact[gauge.name]))

    if gauges:
        verdict.twins += settle(gauges, run_twin, oracle.cpu.workload.smooth, len(failed))
    tally(own := Verdict(), gauges)
    for finding in own.findings:
        unlike = dataclasses.replace(finding, kind=_KIND, detail=KINDS[_KIND])
        report(verdict, unlike if finding.kind == "over_limit" else finding)
    verdict.note(_JUDGED)
