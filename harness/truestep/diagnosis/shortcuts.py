"""Whether a backward pass leaves out a part that a stack expected to be fused with another."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.diagnosis.as_given import explains
from truestep.diagnosis.evidence import Evidence
from truestep.findings.causes import Cause, cause
from truestep.reference import states


class _WithoutLogSoftmax(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._log_softmax_backward_data.default:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def log_softmax_left_out(evidence: Evidence) -> Cause | None:
    cpu, step = evidence.cpu, evidence.step
    if evidence.stage != "gradient" or cpu.spec.dropout:
        return None
    weights, masks = states.tensors(step.before, "weights"), cpu.weight_masks(step.number)
    with _WithoutLogSoftmax():  # type: ignore[no-untyped-call]
        outcome = cpu.replay(weights, cpu.batch(step.batch), masks=masks)
    return cause("log_softmax_left_out") if explains(evidence, outcome) else None
