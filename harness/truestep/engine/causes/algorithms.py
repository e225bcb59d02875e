"""Optimizers that a stack may run in place of the one that was asked for."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from truestep.engine.measure.floors import norm
from truestep.engine.oracles.optimizer import CpuOptimizer
from truestep.engine.oracles.rules import AdamW, Hyperparameters, Momentum, UpdateRule
from truestep.findings.causes import Cause, cause
from truestep.optimizers import ADAMW, LAMB, MOMENTUM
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


_OTHER_DIRECTIONS = (
    (cause("eps_under_root"), _with(_EpsUnderTheRoot)),
    (cause("amsgrad"), _with(_Amsgrad)),
)
_MISTAKEN_FOR = {
    ADAMW: (
        (cause("coupled_decay"), _with(_CoupledDecay)),
        (cause("late_decay"), _with(_LateDecay)),
        (cause("no_bias_correction"), _with(_Uncorrected)),
        *_OTHER_DIRECTIONS,
    ),
    LAMB: (
        (cause("lamb_uncorrected"), _with(_Uncorrected)),
        *_OTHER_DIRECTIONS,
    ),
    MOMENTUM: (
        (cause("nesterov"), _with(_Nesterov)),
        (cause("averaged_momentum"), _with(_Averaged)),
    ),
}


def other_algorithms(spec: RunSpec) -> Iterator[tuple[Cause, type[CpuOptimizer]]]:
    yield from _MISTAKEN_FOR.get(spec.algorithm, ())
    if spec.clip is not None:
        yield cause("clipped_apart"), _ClippedApart
        yield cause("clipped_by_value"), _ClippedByValue
