"""What the stages of a pipeline must agree on, for their gradients to be those of one loss."""

from __future__ import annotations

import math
from typing import Sequence

from torch import Tensor

from truestep.engine.checks.links.record import Script, epsilon
from truestep.engine.measure.floors import distance, norm
from truestep.engine.views import Section, StepView
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.protocol.observed import Backward, StagePlace


def judge_stages(
    script: Script,
    verdict: Verdict,
    warnings: Verdict,
    view: StepView,
    everyone: Sequence[StepView],
) -> None:
    ends = (w for w in everyone if any(own.stage and own.stage.is_last for own in w.passes))
    last = next(ends, None)
    for backward in view.passes:
        if not backward.stage or backward.stage.is_last:
            continue
        where = ("combine", view.step.number, f"the gradient of stage {backward.stage.index}")
        if error := _miss(script, view, backward):
            finding = Finding.of("unexplained", where, error=error)
            script.add(verdict, finding, backward.line, rank=view.rank)
        if last is None:
            continue
        factor = view.division(backward.types) / last.division(last.passes[-1].types)
        if not math.isclose(factor, 1):
            finding = Finding.of("stray_factor", where, times=factor, factor=factor)
            script.add(verdict, finding, backward.line, rank=view.rank)
        clips = [[e for e in w.edits if e.kind == "clip_norm"] for w in (view, last)]
        if all(clips) and not math.isclose(clips[0][0].factor, clips[1][0].factor, rel_tol=0.01):
            finding = Finding.of("clipped_early", where, when="by another norm in each stage")
            why = cause("clipped_while_incomplete")
            script.add(warnings, finding, clips[0][0].line, why, view.rank)


def _miss(script: Script, view: StepView, backward: Backward) -> float:
    """How far the gradient that a pass began with is from any that a later stage handed back."""
    taken, stage = view.of_pass[backward.number].get("taken"), backward.stage
    if taken is None or stage is None or not 0 < norm(taken) < math.inf:
        return 0.0
    mine = [own for own in script.ranks[view.rank].passes.values() if own.stage == stage]
    turn = [own.number for own in mine].index(backward.number)
    handed: list[Tensor] = []
    for later in (StagePlace(index, stage.count) for index in range(stage.index + 1, stage.count)):
        runs = [
            [rank.of_pass[n] for n, own in rank.passes.items() if own.stage == later]
            for rank in script.ranks.values()
        ]
        if {len(run) for run in runs} - {0} != {len(mine)}:
            return 0.0  # not all of its passes are on record
        handed += [own for run in runs if run for own in Section(run[turn], "handed").values()]
    errors = (distance(own, taken) / norm(taken) for own in handed if own.shape == taken.shape)
    error = min(errors, default=0.0)
    return error if error > 2 * epsilon(*backward.types.values(), backward.narrowest) else 0.0
