"""Whether a stack saves work: by a cheaper formula, or by using fewer bits."""

from __future__ import annotations

import statistics
from typing import Any, Collection

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.engine.causes.as_given import explains
from truestep.engine.causes.evidence import Evidence, relative_error
from truestep.engine.checks.steps import clip_shown
from truestep.engine.measure.arithmetic import Tf32Products
from truestep.engine.oracles.model import StepOutcome
from truestep.findings.causes import Cause, cause

_MOST_LEFT = 0.75
"""The share of the error that TF32 may leave. An unrelated rounding of that size would leave √2."""
_MOST_OF_A_NARROW_SUM = 0.4
"""The largest error blamed on a narrow sum. More is nearer to a factor of two than to rounding."""
_GELU_FORMS = (("tanh", "tanh_gelu"), ("none", "exact_gelu"))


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


class _GeluAs(TorchDispatchMode):
    def __init__(self, form: str, operators: Collection[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._form, self._operators, self.has_changed = form, operators, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._operators and kwargs.get("approximate", "none") != self._form:
            kwargs, self.has_changed = {**kwargs, "approximate": self._form}, True
        return func(*args, **kwargs)


def other_gelu(evidence: Evidence) -> Cause | None:
    """The cause if the target's numbers are those of GELU's other form, in either pass or both."""
    cpu, step = evidence.cpu, evidence.step
    forward, backward = torch.ops.aten.gelu.default, torch.ops.aten.gelu_backward.default
    passes = {"both passes": (forward, backward), "the forward pass": (forward,)}
    passes["the backward pass"] = (backward,)
    fits = {}
    for form, why in () if cpu.spec.dropout else _GELU_FORMS:
        for where, operators in passes.items():
            with _GeluAs(form, operators) as mode:
                outcome = cpu.replay_step(step)
            if not mode.has_changed:
                break
            if explains(evidence, outcome):
                fits[cause(why, where=where)] = _left_by(evidence, outcome)
    return min(fits, key=fits.__getitem__, default=None)


def _left_by(evidence: Evidence, outcome: StepOutcome) -> float:
    """The share of the gradients' error that is left if `outcome` is taken to be right."""
    clip, zero = clip_shown(evidence.cpu, outcome), torch.zeros(())
    left = [
        relative_error(evidence.shown[f.tensor], outcome.gradients.get(f.tensor, zero) * clip)
        / (f.error or 1)
        for f in evidence.measured()
    ]
    return statistics.median(left or [0.0])


def in_tf32(evidence: Evidence) -> Cause | None:
    """The cause if rounding the products' operands brings the CPU nearer the target's gradients."""
    cpu, step = evidence.cpu, evidence.step
    over = [finding for finding in evidence.measured() if finding.error]
    if not over or cpu.spec.dropout or cpu.numerics.tf32 or cpu.numerics.compute != "fp32":
        return None
    for cuts in (False, True):
        with Tf32Products(cuts):
            twin = cpu.replay_step(step, twin=0)
        if _left_by(evidence, twin) < _MOST_LEFT:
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
