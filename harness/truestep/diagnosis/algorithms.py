"""Optimizers that a stack may run in place of the one that was asked for."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from truestep.optimizers import ADAMW, LAMB, MOMENTUM
from truestep.reference.floors import norm
from truestep.reference.optimizer import CpuOptimizer
from truestep.reference.rules import AdamW, Hyperparameters, Momentum, UpdateRule
from truestep.spec import RunSpec


class _CoupledDecay(AdamW):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        moments = self.moments(gradient + group.weight_decay * weight, group)
        return weight - group.rate * self.direction(*moments, group)


class _LateDecay(AdamW):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        moved = weight - group.rate * self.direction(*self.moments(gradient, group), group)
        return moved * (1 - group.rate * group.weight_decay)


class _Uncorrected(AdamW):
    def direction(self, first: Tensor, second: Tensor, group: Hyperparameters) -> Tensor:
        return first / (second.sqrt() + group.eps)


class _EpsUnderTheRoot(AdamW):
    def direction(self, first: Tensor, second: Tensor, group: Hyperparameters) -> Tensor:
        first_bias, second_bias = self.biases(group)
        return first / first_bias / (second / second_bias + group.eps).sqrt()


class _Amsgrad(AdamW):
    peak: Tensor | None = None

    def direction(self, first: Tensor, second: Tensor, group: Hyperparameters) -> Tensor:
        self.peak = second if self.peak is None else torch.maximum(self.peak, second)
        first_bias, second_bias = self.biases(group)
        return first / first_bias / ((self.peak / second_bias).sqrt() + group.eps)


class _Nesterov(Momentum):
    def average(self, slot: str, keep: float, term: Tensor) -> Tensor:
        return term + keep * super().average(slot, keep, term)


class _Averaged(Momentum):
    def average(self, slot: str, keep: float, term: Tensor) -> Tensor:
        return super().average(slot, keep, (1 - keep) * term)


class _ClippedApart(CpuOptimizer):
    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        own = clip if gradient is None else self.clip_factor_for(norm(gradient))
        return super().update(name, weight, gradient, own)


class _ClippedByValue(CpuOptimizer):
    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        bound = self.spec.clip or torch.inf
        clamped = None if gradient is None else gradient.clamp(-bound, bound)
        return super().update(name, weight, clamped, 1.0)


def _with(slip: type[UpdateRule]) -> type[CpuOptimizer]:
    """The spec's optimizer with the methods that `slip` overrides: LAMB keeps its trust ratio."""

    class Slipped(CpuOptimizer):
        def find_rule(self) -> type[UpdateRule]:
            right = super().find_rule()
            return slip if issubclass(slip, right) else type(slip.__name__, (slip, right), {})

    return Slipped


_UNCORRECTED = "the moments have no bias correction"
_OTHER_DIRECTIONS = (
    ("eps is added under the square root", _with(_EpsUnderTheRoot)),
    ("it is AMSGrad, which keeps the largest second moment", _with(_Amsgrad)),
)
_MISTAKEN_FOR = {
    ADAMW: (
        ("the decay is added to the gradient, as in Adam and not AdamW", _with(_CoupledDecay)),
        ("the decay is applied after the update", _with(_LateDecay)),
        (_UNCORRECTED, _with(_Uncorrected)),
        *_OTHER_DIRECTIONS,
    ),
    LAMB: (
        (
            f"{_UNCORRECTED}; if that is meant, declare lamb_bias_correction=False",
            _with(_Uncorrected),
        ),
        *_OTHER_DIRECTIONS,
    ),
    MOMENTUM: (
        ("the momentum is Nesterov's", _with(_Nesterov)),
        ("the momentum is an average of the gradients, and not their sum", _with(_Averaged)),
    ),
}


def other_algorithms(spec: RunSpec) -> Iterator[tuple[str, type[CpuOptimizer]]]:
    yield from _MISTAKEN_FOR.get(spec.algorithm, ())
    if spec.clip is not None:
        yield "each tensor is clipped by its own norm", _ClippedApart
        yield "each element is clipped, and not the norm", _ClippedByValue
