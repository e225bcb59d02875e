"""Optimizers that a stack may run in place of the one that was asked for."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from truestep.reference.floors import norm
from truestep.reference.optimizer import CpuOptimizer
from truestep.spec import RunSpec


class _CoupledDecay(CpuOptimizer):
    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        if gradient is None:
            return weight.double()
        term = gradient.double() * clip + self.spec.hyperparameters(weight.ndim)[1] * weight
        return weight - self.rate(weight) * self._adam_direction(name, term)


class _LateDecay(CpuOptimizer):
    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        kept = 1 - self.rate(weight) * self.spec.hyperparameters(weight.ndim)[1]
        decayed = weight.double() * kept
        return decayed + (super().update(name, weight, gradient, clip) - decayed) * kept


class _OtherAdam(CpuOptimizer):
    def _adam_direction(self, name: str, gradient: Tensor) -> Tensor:
        super()._adam_direction(name, gradient)
        biases = (1 - beta ** self._counts[name] for beta in self.spec.betas)
        return self.direction(
            name, self.state["exp_avg"][name], self.state["exp_avg_sq"][name], *biases
        )

    def direction(self, name: str, first: Tensor, second: Tensor, *biases: float) -> Tensor:
        raise NotImplementedError


class _Uncorrected(_OtherAdam):
    def direction(self, name: str, first: Tensor, second: Tensor, *biases: float) -> Tensor:
        return first / (second.sqrt() + self.spec.eps)


class _EpsUnderTheRoot(_OtherAdam):
    def direction(self, name: str, first: Tensor, second: Tensor, *biases: float) -> Tensor:
        return first / biases[0] / (second / biases[1] + self.spec.eps).sqrt()


class _Amsgrad(_OtherAdam):
    def direction(self, name: str, first: Tensor, second: Tensor, *biases: float) -> Tensor:
        peaks = self.state.setdefault("peak", {})
        peaks[name] = torch.maximum(peaks.get(name, second), second)
        return first / biases[0] / ((peaks[name] / biases[1]).sqrt() + self.spec.eps)


class _Nesterov(CpuOptimizer):
    def _average(self, slot: str, name: str, keep: float, term: Tensor) -> Tensor:
        return term + keep * super()._average(slot, name, keep, term)


class _Averaged(CpuOptimizer):
    def _average(self, slot: str, name: str, keep: float, term: Tensor) -> Tensor:
        return super()._average(slot, name, keep, (1 - keep) * term)


class _ClippedApart(CpuOptimizer):
    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        own = clip if gradient is None else self.clip_factor_for(norm(gradient))
        return super().update(name, weight, gradient, own)


class _ClippedByValue(CpuOptimizer):
    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        bound = self.spec.clip or torch.inf
        clamped = None if gradient is None else gradient.clamp(-bound, bound)
        return super().update(name, weight, clamped, 1.0)


def other_algorithms(spec: RunSpec) -> Iterator[tuple[str, type[CpuOptimizer]]]:
    if spec.optimizer == "adamw":
        yield "the decay is added to the gradient, as in Adam and not AdamW", _CoupledDecay
        yield "the decay is applied after the update", _LateDecay
    if spec.optimizer in ("adamw", "lamb"):
        declare = "; if that is meant, declare lamb_bias_correction=False" * (
            spec.optimizer == "lamb"
        )
        yield f"the moments have no bias correction{declare}", _Uncorrected
        yield "eps is added under the square root", _EpsUnderTheRoot
        yield "it is AMSGrad, which keeps the largest second moment", _Amsgrad
    if spec.optimizer == "momentum":
        yield "the momentum is Nesterov's", _Nesterov
        yield "the momentum is an average of the gradients, and not their sum", _Averaged
    if spec.clip is not None:
        yield "each tensor is clipped by its own norm", _ClippedApart
        yield "each element is clipped, and not the norm", _ClippedByValue
