"""Whether a stack saves work: by leaving out part of a backward pass, or by using fewer bits."""

from __future__ import annotations

import statistics
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.engine.causes.as_given import explains
from truestep.engine.causes.evidence import Evidence, relative_error
from truestep.engine.checks.steps import clip_shown
from truestep.engine.measure.arithmetic import Tf32Products
from truestep.findings.causes import Cause, cause

_MOST_LEFT = 0.75
"""The share of the error that TF32 may leave. An unrelated rounding of that size would leave √2."""
_MOST_OF_A_NARROW_SUM = 0.4
"""The largest error blamed on a narrow sum. More is nearer to a factor of two than to rounding."""


class _WithoutLogSoftmax(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._log_softmax_backward_data.default:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def log_softmax_left_out(evidence: Evidence) -> Cause | None:
    cpu, step = evidence.cpu, evidence.step
    if evidence.stage != "gradient" or cpu.spec.dropout:
        return None
    with _WithoutLogSoftmax():  # type: ignore[no-untyped-call]
        outcome = cpu.replay_step(step)
    return cause("log_softmax_left_out") if explains(evidence, outcome) else None


def in_tf32(evidence: Evidence) -> Cause | None:
    """The cause if rounding the products' operands brings the CPU nearer the target's gradients."""
    cpu, step = evidence.cpu, evidence.step
    over = [finding for finding in evidence.measured() if finding.error]
    if not over or cpu.spec.dropout or cpu.numerics.tf32 or cpu.numerics.compute != "fp32":
        return None
    for cuts in (False, True):
        with Tf32Products(cuts):
            twin = cpu.replay_step(step, twin=0)
        clip, zero = clip_shown(cpu, twin), torch.zeros(())
        left = (
            relative_error(evidence.shown[f.tensor], twin.gradients.get(f.tensor, zero) * clip)
            / (f.error or 1)
            for f in over
        )
        if statistics.median(left) < _MOST_LEFT:
            return cause("undeclared_tf32", where="")
    return None


def narrow_bias_sums(evidence: Evidence) -> Cause | None:
    """The cause if only biases are off, by what a 16-bit sum may lose.

    A bias's gradient is a long sum of the terms that its weight's gradient is made from.
    """
    over, right = evidence.telling(), evidence.exact.gradients
    if evidence.stage != "gradient" or evidence.cpu.numerics.compute == "fp32" or not over:
        return None
    for finding in over:
        layer, _, part = finding.tensor.rpartition(".")
        if part != "bias" or f"{layer}.weight" not in right:
            return None
        if not 0 < (finding.error or 0) < _MOST_OF_A_NARROW_SUM:
            return None
    return cause("narrow_bias_sums", narrow=evidence.cpu.numerics.compute)
