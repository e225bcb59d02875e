"""CPU models with torch's known faults, so that each known failure excuses its own fault alone."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truestep import Batch, ImitatingModel, StepOutcome


class _WholeWindows(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.avg_pool2d_backward.default:
            *given, divisor = args
            window, padding, counts_padding = given[2], given[4], given[6]
            if divisor is None and (counts_padding or not any(padding)):
                args = (*given, window[0] * window[-1])
        return func(*args, **(kwargs or {}))


class DividedByWholeWindow(ImitatingModel):
    def replay(self, weights: Mapping[str, Tensor], batch: Batch, **how: Any) -> StepOutcome:
        with _WholeWindows():  # type: ignore[no-untyped-call]
            return super().replay(weights, batch, **how)


class FirstCallDividedAgain(ImitatingModel):
    """A step in two calls of a pipeline's schedule, each with half of the micro-batches."""

    def replay(self, weights: Mapping[str, Tensor], batch: Batch, **how: Any) -> StepOutcome:
        outcome, in_a_call = super().replay(weights, batch, **how), batch.spec.accumulation // 2
        shares = [
            [share / in_a_call if turn < in_a_call else share for turn, share in enumerate(own)]
            for own in how.get("shares") or self.shares(batch)
        ]
        divided = super().replay(weights, batch, **{**how, "shares": shares})
        return dataclasses.replace(outcome, gradients=divided.gradients)
