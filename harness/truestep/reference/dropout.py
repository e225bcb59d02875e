"""Judging dropout. A device's random stream is its own, so only its statistics can be."""

from __future__ import annotations

import math
from typing import Iterator

import torch
from torch import Tensor

from truestep.findings import Finding, Verdict
from truestep.reference import states
from truestep.reference.floors import LEAST_FLOOR, MARGIN, norm, report
from truestep.reference.free_run import fetched_losses
from truestep.reference.model import CpuModel
from truestep.reference.replay import shown_gradients
from truestep.trace import Step
from truestep.workloads.probe import DropoutProbe

DEVIATIONS = 7
"""A healthy statistic strays this many standard deviations less than once in 10^10 times."""
_OFF = "dropout is off"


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
        detail = "is that of the model without dropout"
        verdict.findings.append(
            Finding("dropout", steps[0].number, "loss", detail=detail, hint=_OFF)
        )
    return verdict


def _equals_the_plain_loss(cpu: CpuModel, step: Step, loss: float) -> bool:
    plain = cpu.replay(states.tensors(step.before, "weights"), cpu.batch(step.batch)).loss
    return math.isclose(loss, plain, rel_tol=MARGIN * LEAST_FLOOR)


def _gradients(cpu: CpuModel, step: Step) -> Tensor:
    """A row for each of the probe's two layers."""
    shown = shown_gradients(cpu, step)[0]
    return torch.stack([shown[name].double().flatten() for name in cpu.parameters])


def _slips(cpu: CpuModel, step: Step, earlier: Step | None) -> Iterator[Finding]:
    """Each element of the probe's gradient is the mean of the rows that dropout kept there."""

    def slip(what: str, detail: str, cause: str) -> Finding:
        return Finding("dropout", step.number, what, detail=detail, hint=cause)

    found, rate = _gradients(cpu, step), cpu.spec.dropout
    rows = cpu.batch(step.batch).inputs["rows"].double()
    mean, variance = float(rows.mean()), rate / (1 - rate) * (norm(rows) / len(rows)) ** 2
    reach = DEVIATIONS / math.sqrt(found.numel())
    size, spread = float(found.mean()) / mean, float(found.var()) / variance
    if not abs(size - 1) <= reach * math.sqrt(variance) / mean:
        is_unscaled = math.isclose(size, 1 - rate, rel_tol=0.03)
        cause = "what dropout keeps is not divided by 1 - p" if is_unscaled else ""
        yield slip("the mean", f"of what passes is ×{size:.3g} of the input", cause)
        return
    # One row's fourth moment, or a normal variable's, bounds that of the rows' mean.
    kurtosis = max(3, 1 / (rate * (1 - rate)) - 3)
    if not abs(spread - 1) <= reach * math.sqrt(kurtosis - 1):
        detail = f"is ×{spread:.3g} of what independent masks give at a rate of {rate:g}"
        yield slip("the variance", detail, _why_spread(cpu, spread))
        return
    if _correlated(*found):
        yield slip("the two layers", "have related masks", "they draw the same random numbers")
    if earlier and _correlated(found, _gradients(cpu, earlier)):
        cause = "the random state does not advance from step to step"
        yield slip("the mask", "is related to the last step's", cause)
    before = states.tensors(step.before, "weights")
    weights = torch.stack([before[name].double().flatten() for name in cpu.parameters])
    implied = float((weights * found).sum())
    limit = MARGIN * LEAST_FLOOR * norm(weights) * norm(found)
    if step.loss is not None and not abs(step.loss - implied) <= limit:
        detail = f"is {step.loss:.6g}, and the masks in the gradient give {implied:.6g}"
        yield slip("loss", detail, "backward draws another mask, or the loss is misreported")


def _correlated(one: Tensor, other: Tensor) -> bool:
    correlation = torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1]
    return abs(float(correlation)) > DEVIATIONS / math.sqrt(one.numel())


def _why_spread(cpu: CpuModel, spread: float) -> str:
    spec = cpu.spec
    if spread < 1e-4:
        return _OFF
    sharers = {
        "rows": spec.global_batch,
        "replicas": spec.replicas,
        "micro-batches": spec.accumulation,
    }
    fitting = [who for who, n in sharers.items() if n > 1 and math.isclose(spread, n, rel_tol=0.1)]
    return f"all {fitting[0]} get one mask" if fitting else ""
