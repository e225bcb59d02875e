"""The CPU's optimizer: a spec's clipping, schedule and groups round its optimizer's rule."""

from __future__ import annotations

from typing import Iterable, Mapping

import torch
from torch import Tensor

from truestep import optimizers
from truestep.engine.measure.floors import joint_norm, norm
from truestep.engine.oracles import given
from truestep.engine.oracles.rules import Hyperparameters, UpdateRule
from truestep.errors import SetupError
from truestep.imports import resolve_class
from truestep.numerics import Numerics
from truestep.spec import RunSpec
from truestep.toolkit import DTYPES


class CpuOptimizer:
    """An optimizer that is exact in float64, or a twin that is off as a healthy kernel may be."""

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
        self._kind = self.find_rule()
        self._rules: dict[str, UpdateRule] = {}

    def find_rule(self) -> type[UpdateRule]:
        algorithm = self.spec.algorithm
        if algorithm is optimizers.GIVEN:
            return given.rule_for(self.spec)
        return resolve_class(algorithm.rule, UpdateRule, f"the rule of {algorithm.name}")  # type: ignore[type-abstract]

    def anew(self) -> CpuOptimizer:
        return CpuOptimizer(self.spec, self.numerics, self.momentum_masks, self.is_twin)

    def clip_factor(self, gradients: Iterable[Tensor]) -> float:
        if self.spec.clip is None:
            return 1.0
        return self.clip_factor_for(joint_norm(gradients))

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
        weight = weight.to(self.dtype, copy=True)  # a rule may work in place
        if gradient is None:
            if not self.numerics.unused_get_zeros:
                return weight
            gradient = torch.zeros_like(weight)
        spec, rule = self.spec, self.rule_of(name)
        decay = spec.hyperparameters(weight.ndim)[1]
        betas = self.numerics.betas[self.updates] if self.numerics.betas else spec.betas
        group = Hyperparameters(self.rate(weight), decay, spec.momentum, betas, spec.eps)
        rule.count += 1
        gradient = gradient.to(self.dtype, copy=True)
        new = rule.update(weight, gradient if clip == 1 else gradient.mul_(clip), group)
        if not isinstance(new, Tensor) or new.shape != weight.shape:
            raise SetupError(f"update() of {spec.algorithm.rule} must return the new weight")
        self._note_state(name, rule)
        return new

    def finish_step(self) -> None:
        self.updates += 1

    def rule_of(self, name: str) -> UpdateRule:
        if name not in self._rules:
            mask = self.momentum_masks.get(name)
            masks = {} if mask is None else {self.spec.algorithm.momentum_slot: mask}
            self._rules[name] = self._kind(self.numerics, self.is_twin, masks)
            self._rules[name].name = name
        return self._rules[name]

    def _note_state(self, name: str, rule: UpdateRule) -> None:
        algorithm = self.spec.algorithm
        for slot, value in rule.slots.items():
            if slot not in algorithm.slots and algorithm is not optimizers.GIVEN:
                raise SetupError(
                    f"{algorithm.rule} keeps {slot!r}; list it in the slots of {algorithm.name}"
                )
            self.state.setdefault(slot, {})[name] = value
            self.bulk[slot, name] = rule.bulk[slot] if slot in rule.bulk else norm(value)
