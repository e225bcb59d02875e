"""Each optimizer's arithmetic as its paper gives it, and the class that a new one extends."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Mapping

from torch import Tensor

from truestep.numerics import Numerics
from truestep.reference.floors import FLOAT32_EPSILON, norm


@dataclass(frozen=True)
class Hyperparameters:
    """Those of one parameter group at one step."""

    rate: float
    """With the schedule applied."""
    weight_decay: float
    momentum: float
    betas: tuple[float, float]
    eps: float


class UpdateRule(abc.ABC):
    """How an optimizer moves one tensor. Each tensor has an instance of its own for the run.

    truestep runs a rule twice: in float64 for the right answer, and as a twin in the target's type
    to learn how far rounding may move that answer. So compute in the type that is handed in.
    """

    def __init__(self, numerics: Numerics, is_twin: bool, masks: Mapping[str, Tensor]) -> None:
        self.numerics, self.is_twin = numerics, is_twin
        self.count = 0
        """The number of this update, from 1. A step without a gradient is not counted."""
        self.slots: dict[str, Tensor] = {}
        """The state that the target's is held against. Write it with `average` or `store`."""
        self.bulk: dict[str, float] = {}
        """The norm that each slot would have if its terms never cancelled."""
        self._masks = masks

    @abc.abstractmethod
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        """The new weight. The gradient is already averaged, unscaled and clipped."""

    def average(self, slot: str, keep: float, term: Tensor) -> Tensor:
        """Set a slot, which starts at zero, to `keep` times itself plus `term`, and return it."""
        value = self.slots[slot] * keep + term if slot in self.slots else term
        return self._set(slot, value, self.bulk.get(slot, 0.0) * keep + norm(term))

    def store(self, slot: str, value: Tensor) -> Tensor:
        """Set a slot that is no running sum, and return it."""
        return self._set(slot, value, norm(value))

    def _set(self, slot: str, value: Tensor, bulk: float) -> Tensor:
        self.slots[slot] = value * self._masks[slot] if slot in self._masks else value
        self.bulk[slot] = bulk
        return self.slots[slot]


class Sgd(UpdateRule):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        return weight - group.rate * gradient


class Momentum(UpdateRule):
    """SGD with momentum and L2 decay."""

    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        term = gradient + group.weight_decay * weight
        return weight - group.rate * self.average("momentum_buffer", group.momentum, term)


class AdamW(UpdateRule):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        direction = self.direction(*self.moments(gradient, group), group)
        return weight * (1 - group.rate * group.weight_decay) - group.rate * direction

    def moments(self, gradient: Tensor, group: Hyperparameters) -> tuple[Tensor, Tensor]:
        beta1, beta2 = group.betas
        return (
            self.average("exp_avg", beta1, (1 - beta1) * gradient),
            self.average("exp_avg_sq", beta2, (1 - beta2) * gradient * gradient),
        )

    def biases(self, group: Hyperparameters) -> tuple[float, float]:
        beta1, beta2 = group.betas
        # Kernels take beta to the power in float32, and 1 - beta^t magnifies that rounding.
        skew = FLOAT32_EPSILON / 2 if self.is_twin else 0.0
        return 1 - (beta1 * (1 + skew)) ** self.count, 1 - (beta2 * (1 - skew)) ** self.count

    def direction(self, first: Tensor, second: Tensor, group: Hyperparameters) -> Tensor:
        first_bias, second_bias = self.biases(group)
        root = math.sqrt(second_bias)
        eps = group.eps / (root if self.numerics.eps_before_correction else 1.0)
        return first / first_bias / (second.sqrt() / root + eps)


class Lamb(AdamW):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        direction = self.direction(*self.moments(gradient, group), group)
        direction = direction + group.weight_decay * weight
        weight_norm, direction_norm = norm(weight), norm(direction)
        weight_norm = min(weight_norm, self.numerics.lamb_weight_norm_cap or math.inf)
        trust = weight_norm / direction_norm if weight_norm and direction_norm else 1.0
        return weight - group.rate * trust * direction

    def direction(self, first: Tensor, second: Tensor, group: Hyperparameters) -> Tensor:
        if self.numerics.lamb_bias_correction:
            return super().direction(first, second, group)
        return first / (second.sqrt() + group.eps)
