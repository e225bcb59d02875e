"""Likely causes, given only when the numbers fit one."""

from __future__ import annotations

import dataclasses
import math
import statistics
from typing import Mapping

import torch
from torch import Tensor

from truestep.findings import Finding, Verdict
from truestep.reference import states
from truestep.reference.floors import norm
from truestep.reference.model import CpuModel
from truestep.spec import RunSpec
from truestep.trace import Step, Trace


def _first_findings(verdict: Verdict, stage: str) -> list[Finding]:
    found = [finding for finding in verdict.findings if finding.stage == stage]
    return [finding for finding in found if finding.step == found[0].step]


def _set_hint(verdict: Verdict, findings: list[Finding], hint: str) -> None:
    verdict.findings = [
        dataclasses.replace(f, hint=hint) if f in findings and not f.hint else f
        for f in verdict.findings
    ]


def explain_factor(verdict: Verdict, trace: Trace) -> None:
    """Nearly every bad tensor is the right one times one number."""
    for stage in ("gradient", "update"):
        findings = _first_findings(verdict, stage)
        factors = [finding.factor for finding in findings if finding.factor is not None]
        if not factors:
            continue
        factor = statistics.median(factors)
        alike = sum(math.isclose(f, factor, rel_tol=0.03, abs_tol=1e-6) for f in factors)
        if alike >= 0.75 * len(findings):
            whole = len(findings) >= 0.75 * verdict.compared[stage]
            step = next(step for step in trace.steps if step.number == findings[0].step)
            _set_hint(verdict, findings, _name_factor(stage, factor, trace.spec, step, whole))


def _name_factor(stage: str, factor: float, spec: RunSpec, step: Step, whole: bool) -> str:
    if abs(factor) < 1e-6:
        return "the gradient is zero, so it is lost" if stage == "gradient" else "nothing moves"
    if step.before and step.after:
        change = step.before.loss_scale / step.after.loss_scale
        if whole and change != 1 and math.isclose(factor, change, rel_tol=0.03):
            return (
                f"it is ×{change:g} as the loss scale changes, so it is unscaled by the new scale"
            )
    if whole and step.number > 1:
        return f"it has the right direction, and is ×{factor:.4g} in size from step {step.number}"
    meanings = {
        spec.first_loss_scale: "the loss scale",
        spec.accumulation * spec.replicas: "the number of micro-batches on all replicas",
        spec.replicas: "the number of replicas",
        spec.accumulation: "the number of micro-batches",
    }
    for value, meaning in meanings.items():
        if whole and value != 1 and math.isclose(factor, value, rel_tol=0.03):
            return f"it is ×{value:g}, {meaning}, so a division by that is missing"
        if whole and value != 1 and math.isclose(factor, 1 / value, rel_tol=0.03):
            return f"it is ×1/{value:g}, so it is divided by {meaning} once too often"
    return f"it has the right direction, and is ×{factor:.4g} in size"


def explain_micro_batches(
    verdict: Verdict, cpu: CpuModel, step: Step, shown: Mapping[str, Tensor]
) -> None:
    """Fit the worst gradient as a mix of the micro-batches' own, and see which are absent."""
    findings = [f for f in _first_findings(verdict, "gradient") if f.limit and f.factor is None]
    turns, replicas = cpu.spec.accumulation, cpu.spec.replicas
    if not findings or not 1 < turns * replicas <= 32:
        return
    worst = max(findings, key=lambda finding: shown[finding.tensor].numel())
    target = shown[worst.tensor].double().flatten()
    weights, batch = states.tensors(step.before, "weights"), cpu.batch(step.batch)
    cells = [(replica, turn) for replica in range(replicas) for turn in range(turns)]
    columns = []
    for cell in cells:
        shares = [[float((r, t) == cell) for t in range(turns)] for r in range(replicas)]
        alone = cpu.replay(weights, batch, shares=shares, masks=cpu.weight_masks(step.number))
        columns.append(alone.gradients.get(worst.tensor, torch.zeros_like(target)).flatten())
    matrix = torch.stack(columns, dim=1)
    mix = torch.linalg.pinv(matrix) @ target
    assert worst.limit is not None
    if len(target) < 4 * len(cells) or norm(matrix @ mix - target) > worst.limit * norm(target):
        return
    used = [cell for cell, share in zip(cells, mix.abs()) if share > 0.05 * mix.abs().max()]
    used_turns, used_replicas = {turn for _, turn in used}, {replica for replica, _ in used}
    if turns > 1 and used_turns == {turns - 1}:
        hint = "it equals the last micro-batch's gradient alone, so accumulation is lost"
    elif len(used_turns) < turns:
        lost = ", ".join(str(turn + 1) for turn in range(turns) if turn not in used_turns)
        hint = f"micro-batch {lost} of {turns} is left out"
    elif len(used_replicas) < replicas:
        hint = "it holds only some replicas' rows, so it is not reduced over them"
    else:
        hint = "every micro-batch is there, with the wrong weights"
    _set_hint(verdict, findings, hint)
