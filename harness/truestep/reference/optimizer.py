"""SGD, AdamW and LAMB as their papers give them, one tensor at a time."""

from __future__ import annotations

import math
from typing import Iterable, Mapping

import torch
from torch import Tensor

from truestep.numerics import Numerics
from truestep.reference.floors import FLOAT32_EPSILON, norm
from truestep.spec import RunSpec
from truestep.toolkit import DTYPES


class CpuOptimizer:
    """Exact in float64, or a twin that is off as much as a healthy kernel may be."""

    def __init__(
        self, spec: RunSpec, numerics: Numerics, momentum_masks: Mapping[str, Tensor], is_twin: bool
    ) -> None:
        self.spec, self.numerics, self.is_twin = spec, numerics, is_twin
        self.momentum_masks = momentum_masks
        self.dtype = DTYPES[numerics.optimizer] if is_twin else torch.float64
        self.state: dict[str, dict[str, Tensor]] = {}
        self.bulk: dict[tuple[str, str], float] = {}
        """The norm that each state would have if its terms never cancelled."""
        self.updates = 0
        self._counts: dict[str, int] = {}

    def anew(self) -> CpuOptimizer:
        return CpuOptimizer(self.spec, self.numerics, self.momentum_masks, self.is_twin)

    def clip_factor(self, gradients: Iterable[Tensor]) -> float:
        if self.spec.clip is None:
            return 1.0
        return self.clip_factor_for(math.sqrt(sum(norm(gradient) ** 2 for gradient in gradients)))

    def clip_factor_for(self, total: float) -> float:
        if self.spec.clip is None or total + self.numerics.clip_eps <= self.spec.clip:
            return 1.0
        skew = torch.finfo(DTYPES[self.numerics.clip_norm]).eps if self.is_twin else 0.0
        return self.spec.clip / (total + self.numerics.clip_eps) * (1 + skew)

    def rate(self, weight: Tensor) -> float:
        declared = self.numerics.rate_factors
        factor = declared[self.updates] if declared else self.spec.rate_factor(self.updates)
        return self.spec.hyperparameters(weight.ndim)[0] * factor

    def update(self, name: str, weight: Tensor, gradient: Tensor | None, clip: float) -> Tensor:
        """The new weight. Call `finish_step` once every tensor has had its turn."""
        weight = weight.to(self.dtype)
        if gradient is None:
            if not self.numerics.unused_get_zeros:
                return weight
            gradient = torch.zeros_like(weight)
        gradient = gradient.to(self.dtype) * clip
        spec = self.spec
        rate, decay = self.rate(weight), spec.hyperparameters(weight.ndim)[1]
        if spec.optimizer == "sgd":
            return weight - rate * gradient
        if spec.optimizer == "momentum":
            term = gradient + decay * weight
            return weight - rate * self._average("momentum_buffer", name, spec.momentum, term)
        direction = self._adam_direction(name, gradient)
        if spec.optimizer == "adamw":
            return weight * (1 - rate * decay) - rate * direction
        direction = direction + decay * weight
        weight_norm, direction_norm = norm(weight), norm(direction)
        weight_norm = min(weight_norm, self.numerics.lamb_weight_norm_cap or math.inf)
        trust = weight_norm / direction_norm if weight_norm and direction_norm else 1.0
        return weight - rate * trust * direction

    def finish_step(self) -> None:
        self.updates += 1

    def _adam_direction(self, name: str, gradient: Tensor) -> Tensor:
        beta1, beta2 = self.spec.betas
        count = self._counts[name] = self._counts.get(name, 0) + 1
        first = self._average("exp_avg", name, beta1, (1 - beta1) * gradient)
        second = self._average("exp_avg_sq", name, beta2, (1 - beta2) * gradient * gradient)
        if self.spec.optimizer == "lamb" and not self.numerics.lamb_bias_correction:
            return first / (second.sqrt() + self.spec.eps)
        # Kernels take beta to the power in float32, and 1 - beta^t magnifies that rounding.
        skew = FLOAT32_EPSILON / 2 if self.is_twin else 0.0
        first_bias = 1 - (beta1 * (1 + skew)) ** count
        second_bias = math.sqrt(1 - (beta2 * (1 - skew)) ** count)
        eps = self.spec.eps / (second_bias if self.numerics.eps_before_correction else 1.0)
        return first / first_bias / (second.sqrt() / second_bias + eps)

    def _average(self, slot: str, name: str, keep: float, term: Tensor) -> Tensor:
        slots = self.state.setdefault(slot, {})
        value = slots[name] * keep + term if name in slots else term
        if slot != "exp_avg_sq" and name in self.momentum_masks:
            value = value * self.momentum_masks[name]
        slots[name] = value
        self.bulk[slot, name] = self.bulk.get((slot, name), 0.0) * keep + norm(term)
        return value
