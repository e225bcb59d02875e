"""CPU models with DeepSpeed's known faults. The reference imports them, and never DeepSpeed."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Mapping

from torch import Tensor

from truestep import Batch, CpuOptimizer, ImitatingModel, StepOutcome, Unsupported

Weights = Mapping[str, Tensor]


class UnscaledByNewScale(ImitatingModel):
    def replay(self, weights: Weights, batch: Batch, **how: Any) -> StepOutcome:
        around = self.states_around(batch)
        change = around[0].loss_scale / around[1].loss_scale if around else 1.0
        return self.scaled(super().replay(weights, batch, **how), min(change, 1.0))


class _Unclipped(CpuOptimizer):
    def clip_factor_for(self, total: float) -> float:
        return 1.0


class ClippedByFirstStage(ImitatingModel):
    """The gradients come clipped, since an optimizer is not told whose they are."""

    smaller: ClassVar[bool] = False
    """Whether the first stage gets the smaller share, where the layers do not divide evenly."""

    def replay(self, weights: Weights, batch: Batch, **how: Any) -> StepOutcome:
        outcome, layers = super().replay(weights, batch, **how), self.workload.stages(self.exact)[0]
        count = (math.floor if self.smaller else math.ceil)(len(layers) / self.trace.ranks)
        owners = tuple(f"{layer.module}." for layer in layers[:count])
        own = (gradient for name, gradient in outcome.gradients.items() if name.startswith(owners))
        return self.scaled(outcome, super().optimizer(how.get("twin") is not None).clip_factor(own))

    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        return self.mixed(_Unclipped, super().optimizer(is_twin))


def _updates_before_resume(cpu: ImitatingModel) -> int:
    if not cpu.trace.resumed_from:
        raise Unsupported("this run does not resume another")
    steps = cpu.trace.start.step
    return steps - (0 < (cpu.spec.overflow_step or 0) <= steps)


class GroupsLostAtResume(ImitatingModel):
    """A schedule gives each group its rate back after one step, and nothing gives the decay."""

    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        resumed_at, spec = _updates_before_resume(self), self.spec
        rate, decay = spec.hyperparameters(self.parameters[self.trainable[0]].ndim)
        merged = spec.replace(groups=False, lr=rate, weight_decay=decay)

        class OneGroup(CpuOptimizer):
            def update(
                self, name: str, weight: Tensor, gradient: Tensor | None, clip: float
            ) -> Tensor:
                self.spec = merged if self.updates >= resumed_at else spec
                if spec.schedule != "constant" and self.updates > resumed_at:
                    self.spec = merged.replace(lr=spec.hyperparameters(weight.ndim)[0])
                return super().update(name, weight, gradient, clip)

        return self.mixed(OneGroup, super().optimizer(is_twin))


class StepCountShared(ImitatingModel):
    by_groups: ClassVar[bool] = False
    """Whether each group adds to the count, or each tensor."""

    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        resumed_at = _updates_before_resume(self)
        settings = {n: self.spec.hyperparameters(self.parameters[n].ndim) for n in self.trainable}
        groups = list(dict.fromkeys(settings.values()))
        turns = {name: groups.index(own) for name, own in settings.items()}
        if not self.by_groups:
            turns = {name: turn for turn, name in enumerate(sorted(turns, key=turns.__getitem__))}
        stride = max(turns.values()) + 1

        class OneCount(CpuOptimizer):
            def update(
                self, name: str, weight: Tensor, gradient: Tensor | None, clip: float
            ) -> Tensor:
                if (since := self.updates - resumed_at) >= 0:
                    self.rule_of(name).count = resumed_at + since * stride + turns[name]
                return super().update(name, weight, gradient, clip)

        return self.mixed(OneCount, super().optimizer(is_twin))


class ClippedBySmallerStage(ClippedByFirstStage):
    smaller = True


class StepCountSharedByGroups(StepCountShared):
    by_groups = True
