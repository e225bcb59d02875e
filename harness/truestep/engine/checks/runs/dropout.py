"""Judging dropout. A device's random stream is its own, so only its statistics can be."""

from __future__ import annotations

import math
from typing import Any, Iterator

import torch
from torch import Tensor

from truestep.engine.checks import states
from truestep.engine.checks.runs.free_run import fetched_losses
from truestep.engine.checks.steps import shown_gradients
from truestep.engine.measure.floors import LEAST_FLOOR, MARGIN, norm, report
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.trace import Step
from truestep.workloads.probe import DropoutProbe

DEVIATIONS = 7
"""A healthy statistic strays this many standard deviations less than once in 10^10 times."""


def judge_dropout(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    if not states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        return verdict
    steps = cpu.trace.steps
    verdict.judged = len(steps)
    if isinstance(cpu.workload, DropoutProbe):
        for step, earlier in zip(steps, (None, *steps)):
            for finding in _slips(cpu, step, earlier):
                report(verdict, finding)
    elif all(_equals_the_plain_loss(cpu, step, loss) for _, step, loss in fetched_losses(cpu)):
        finding = Finding.of("loss_without_dropout", ("dropout", steps[0].number, "loss"))
        verdict.findings.append(finding.because(cause("dropout_off")))
    return verdict


def _equals_the_plain_loss(cpu: CpuModel, step: Step, loss: float) -> bool:
    return math.isclose(loss, cpu.replay_step(step).loss, rel_tol=MARGIN * LEAST_FLOOR)


def _gradients(cpu: CpuModel, step: Step) -> Tensor:
    """The target's gradients, with a row for each of the probe's two layers."""
    shown = shown_gradients(cpu, step)[0]
    return torch.stack([shown[name].double().flatten() for name in cpu.parameters])


def _slips(cpu: CpuModel, step: Step, earlier: Step | None) -> Iterator[Finding]:
    """A step's dropout faults, from the probe's gradient.

    Each element of that is the mean of the rows that dropout kept there.
    """

    def slip(what: str, kind: str, why: Cause | None, **values: Any) -> Finding:
        return Finding.of(kind, ("dropout", step.number, what), **values).because(why)

    found, rate = _gradients(cpu, step), cpu.spec.dropout
    rows = cpu.batch(step.batch).inputs["rows"].double()
    mean, variance = float(rows.mean()), rate / (1 - rate) * (norm(rows) / len(rows)) ** 2
    reach = DEVIATIONS / math.sqrt(found.numel())
    size, spread = float(found.mean()) / mean, float(found.var()) / variance
    if not abs(size - 1) <= reach * math.sqrt(variance) / mean:
        is_unscaled = math.isclose(size, 1 - rate, rel_tol=0.03)
        why = cause("dropout_unscaled") if is_unscaled else None
        yield slip("the mean", "dropout_mean", why, size=size)
        return
    # One row's fourth moment, or a normal variable's, bounds that of the rows' mean.
    kurtosis = max(3, 1 / (rate * (1 - rate)) - 3)
    if not abs(spread - 1) <= reach * math.sqrt(kurtosis - 1):
        why = _why_spread(cpu, spread)
        yield slip("the variance", "dropout_variance", why, spread=spread, rate=rate)
        return
    if _correlated(*found):
        yield slip("the two layers", "related_layers", cause("same_random_numbers"))
    if earlier and _correlated(found, _gradients(cpu, earlier)):
        yield slip("the mask", "related_steps", cause("random_state_stuck"))
    before = snapshots.tensors(step.before, "weights")
    weights = torch.stack([before[name].double().flatten() for name in cpu.parameters])
    implied = float((weights * found).sum())
    limit = MARGIN * LEAST_FLOOR * norm(weights) * norm(found)
    if step.loss is not None and not abs(step.loss - implied) <= limit:
        why = cause("backward_draws_again")
        yield slip("loss", "other_masks_in_backward", why, found=step.loss, right=implied)


def _correlated(one: Tensor, other: Tensor) -> bool:
    correlation = torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1]
    return abs(float(correlation)) > DEVIATIONS / math.sqrt(one.numel())


def _why_spread(cpu: CpuModel, spread: float) -> Cause | None:
    spec = cpu.spec
    if spread < 1e-4:
        return cause("dropout_off")
    sharers = {
        "rows": spec.global_batch,
        "replicas": spec.replicas,
        "micro-batches": spec.accumulation,
    }
    fitting = [who for who, n in sharers.items() if n > 1 and math.isclose(spread, n, rel_tol=0.1)]
    return cause("one_mask_for_all", sharers=fitting[0]) if fitting else None
