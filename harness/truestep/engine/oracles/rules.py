"""Each optimizer's arithmetic as its paper gives it, and the class that a new one extends."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Mapping

from torch import Tensor

from truestep.engine.measure.floors import FLOAT32_EPSILON, norm
from truestep.numerics import Numerics
from truestep.toolkit import DTYPES


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of one parameter group at one step."""

    rate: float
    """The learning rate, with the schedule applied."""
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
        self.name = ""
        """The name of the rule's tensor."""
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
        if self.numerics.adam_step != "fp32":
            return weight - group.rate * self.with_decay(direction, weight, group)
        return (weight * (1 - group.rate * group.weight_decay)).sub_(group.rate * direction)

    def with_decay(self, direction: Tensor, weight: Tensor, group: Hyperparameters) -> Tensor:
        if not self.is_twin or self.numerics.adam_step == "fp32":
            return direction + group.weight_decay * weight
        narrow = DTYPES[self.numerics.adam_step]

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.to(narrow).to(weight.dtype)

        decay = rounded(rounded(weight.new_tensor(group.weight_decay)) * weight)
        return rounded(rounded(direction) + decay)

    def moments(self, gradient: Tensor, group: Hyperparameters) -> tuple[Tensor, Tensor]:
        beta1, beta2 = group.betas
        return (
            self.average("exp_avg", beta1, (1 - beta1) * gradient),
            self.average("exp_avg_sq", beta2, ((1 - beta2) * gradient).mul_(gradient)),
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
        return (first / first_bias).div_(second.sqrt().div_(root).add_(eps))


class Lamb(AdamW):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        direction = self.direction(*self.moments(gradient, group), group)
        direction = self.with_decay(direction, weight, group)
        weight_norm, direction_norm = norm(weight), norm(direction)
        weight_norm = min(weight_norm, self.numerics.lamb_weight_norm_cap or math.inf)
        trust = weight_norm / direction_norm if weight_norm and direction_norm else 1.0
        return weight - group.rate * trust * direction

    def direction(self, first: Tensor, second: Tensor, group: Hyperparameters) -> Tensor:
        if self.numerics.lamb_bias_correction:
            return super().direction(first, second, group)
        return first / (second.sqrt() + group.eps)


class Muon(AdamW):
    """Muon (Jordan et al., 2024), with Nesterov momentum. What is no matrix is left to AdamW."""

    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        is_matrix = weight.ndim == 2 or (weight.ndim == 4 and self.numerics.muon_as_published)
        if not is_matrix or any(word in self.name.lower() for word in self.numerics.muon_skips):
            return super().update(weight, gradient, group)
        keep = group.momentum
        average = self.average("momentum_buffer", keep, (1 - keep) * gradient)
        ahead = ((1 - keep) * gradient + keep * average).flatten(1)
        size = norm(ahead) + 1e-7 if self.numerics.muon_as_published else max(norm(ahead), 1e-7)
        # The iteration is meant to run in bfloat16, so that is a healthy kernel's rounding.
        start = (ahead.bfloat16() if self.is_twin else ahead) / size
        direction = _orthogonalized(start).to(weight.dtype)
        gain = math.sqrt(max(1, ahead.shape[0] / ahead.shape[1]))
        step = group.rate * gain * direction.reshape(weight.shape)
        return weight * (1 - group.rate * group.weight_decay) - step


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which take each singular value from below 1 to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    for _ in range(5):
        gram = matrix @ matrix.T
        factor = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrix = matrix.addmm(factor, matrix, beta=3.4445)
    return matrix


class Adafactor(UpdateRule):
    """Adafactor (Shazeer and Stern, 2018), with rate-capped relative steps and decoupled decay."""

    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        share, squares = self.count**-0.8, gradient * gradient
        if gradient.ndim > 1:
            rows = self.average("row_var", 1 - share, share * squares.mean(-1, keepdim=True))
            columns = self.average("col_var", 1 - share, share * squares.mean(-2, keepdim=True))
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=FLOAT32_EPSILON)
        else:
            variance = self.average("variance", 1 - share, share * squares)
        direction = gradient / variance.sqrt().clamp(min=FLOAT32_EPSILON)
        step = max(1e-3, _root_mean_square(weight)) * min(group.rate, self.count**-0.5)
        step /= max(1.0, _root_mean_square(direction))
        return weight * (1 - group.rate * group.weight_decay) - step * direction


def _root_mean_square(tensor: Tensor) -> float:
    return norm(tensor) / math.sqrt(tensor.numel())
