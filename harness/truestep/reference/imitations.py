"""CPU models with a known fault of a stack. What still differs from one is another fault."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truestep.errors import Unsupported, unknown
from truestep.findings.imitated import DIVISORS, IMITATIONS
from truestep.protocol.tensorfile import TensorFile
from truestep.reference import states
from truestep.reference.floors import distance
from truestep.reference.model import CpuModel, Outcome
from truestep.reference.optimizer import CpuOptimizer
from truestep.toolkit import DTYPES
from truestep.trace import State
from truestep.trainer import Batch

Weights = Mapping[str, Tensor]


def _around(cpu: CpuModel, batch: Batch) -> tuple[State, State] | None:
    """The target's states before and after the step on this batch, if it was observed."""
    step = next((step for step in cpu.trace.steps if step.batch == batch.index), None)
    return (step.before, step.after) if step and step.before and step.after else None


def _times(outcome: Outcome, factor: float) -> Outcome:
    gradients = {name: gradient * factor for name, gradient in outcome.gradients.items()}
    return dataclasses.replace(outcome, gradients=gradients)


def _miscounting(divisor: str, power: int) -> type[CpuModel]:
    class Miscounting(CpuModel):
        def replay(self, weights: Weights, batch: Batch, **how: Any) -> Outcome:
            count = DIVISORS[divisor](self.spec)
            if divisor == "loss_scale":
                around = _around(self, batch)
                count = around[0].loss_scale if around else count
                if power < 0:
                    how["loss_scale"] = 1.0  # the loss may never have had it, and so underflows
            return _times(super().replay(weights, batch, **how), count**power)

    return Miscounting


class _UnscaledByNewScale(CpuModel):
    def replay(self, weights: Weights, batch: Batch, **how: Any) -> Outcome:
        around = _around(self, batch)
        change = around[0].loss_scale / around[1].loss_scale if around else 1.0
        return _times(super().replay(weights, batch, **how), min(change, 1.0))


class _Unclipped(CpuOptimizer):
    def clip_factor_for(self, total: float) -> float:
        return 1.0


class _ClippedByFirstStage(CpuModel):
    """Its gradients come clipped, since an optimizer is not told whose they are."""

    smaller: ClassVar[bool] = False
    """Whether the first stage gets the smaller share, where the layers do not divide evenly."""

    def replay(self, weights: Weights, batch: Batch, **how: Any) -> Outcome:
        outcome, layers = super().replay(weights, batch, **how), self.workload.stages(self.exact)[0]
        count = (math.floor if self.smaller else math.ceil)(len(layers) / self.trace.ranks)
        owners = tuple(f"{layer.module}." for layer in layers[:count])
        own = (gradient for name, gradient in outcome.gradients.items() if name.startswith(owners))
        return _times(outcome, super().optimizer(how.get("twin") is not None).clip_factor(own))

    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        return _mixed(_Unclipped, super().optimizer(is_twin))


def _mixed(slip: type[CpuOptimizer], right: CpuOptimizer) -> CpuOptimizer:
    """`right`, which may be another imitation's, with the methods that `slip` overrides."""
    kind: type[CpuOptimizer] = type(slip.__name__, (slip, type(right)), {})
    return kind(right.spec, right.numerics, right.momentum_masks, right.is_twin)


class _AdamAhead(CpuModel):
    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        given = TensorFile.open(self.origin().trace.given_file).section("weights")
        storage, stepped = DTYPES[self.numerics.storage], set()

        class Ahead(CpuOptimizer):
            def update(
                self, name: str, weight: Tensor, gradient: Tensor | None, clip: float
            ) -> Tensor:
                if name not in stepped and (gradient is not None or self.numerics.unused_get_zeros):
                    stepped.add(name)
                    super().update(name, given[name].to(storage), torch.zeros_like(weight), 1.0)
                return super().update(name, weight, gradient, clip)

        return _mixed(Ahead, super().optimizer(is_twin))


def _updates_before_resume(cpu: CpuModel) -> int:
    if not cpu.trace.resumed_from:
        raise Unsupported("this run does not resume another")
    steps = cpu.trace.start.step
    return steps - (0 < (cpu.spec.overflow_step or 0) <= steps)


class _GroupsLostAtResume(CpuModel):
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

        return _mixed(OneGroup, super().optimizer(is_twin))


class _StepCountShared(CpuModel):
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
                    self._rule_of(name).count = resumed_at + since * stride + turns[name]
                return super().update(name, weight, gradient, clip)

        return _mixed(OneCount, super().optimizer(is_twin))


def _passes(count: int) -> Iterator[list[int]]:
    """Orders in which each micro-batch passes twice.

    In a pipeline, backward lags behind, and catches up at the end of each call of the schedule.
    """
    yield sorted(2 * [*range(count)])
    for in_a_call in (size for size in range(count, 1, -1) if count % size == 0):
        for lag in range(1, in_a_call):
            times = [
                (turn // in_a_call, turn + late, turn)
                for turn in range(count)
                for late in (0, lag + 0.5)
            ]
            yield [turn for *_, turn in sorted(times)]


class _BuffersTwice(CpuModel):
    """In the modules whose count of batches shows it."""

    def replay(self, weights: Weights, batch: Batch, **how: Any) -> Outcome:
        outcome = super().replay(weights, batch, **how)
        if (around := _around(self, batch)) is None:
            return outcome
        shown, micro_batches = states.tensors(around[1], "weights"), batch.micro_batches(0)

        def after(order: Sequence[int], twin: int | None) -> dict[str, Tensor]:
            rows = {n: torch.cat([micro_batches[turn][n] for turn in order]) for n in batch.inputs}
            longer = Batch(
                batch.index, rows, batch.spec.replace(accumulation=len(order), replicas=1)
            )
            forward_only = [[0.0] * len(order)]
            return CpuModel.replay(self, weights, longer, twin=twin, shares=forward_only).buffers

        exact = [(order, after(order, None)) for order in _passes(len(micro_batches))]
        for counter, right in outcome.buffers.items():
            if right.is_floating_point() or states.identical(shown[counter], right):
                continue
            owner = counter.rpartition(".")[0]
            names = [name for name in self.buffers if name.rpartition(".")[0] == owner]
            misfits = [sum(distance(shown[n], found[n]) for n in names) for _, found in exact]
            order, twice = exact[misfits.index(min(misfits))]
            twice = twice if how.get("twin") is None else after(order, how["twin"])
            outcome.buffers.update({name: twice[name] for name in names})
        return outcome


class _BuffersStill(CpuModel):
    """Those that the target left exactly as they were."""

    def replay(self, weights: Weights, batch: Batch, **how: Any) -> Outcome:
        outcome = super().replay(weights, batch, **how)
        if around := _around(self, batch):
            shown = states.tensors(around[1], "weights")
            still = [name for name in self.buffers if states.identical(shown[name], weights[name])]
            outcome.buffers.update({name: weights[name] for name in still})
        return outcome


class _ClippedBySmallerStage(_ClippedByFirstStage):
    smaller = True


class _StepCountSharedByGroups(_StepCountShared):
    by_groups = True


MODELS: Mapping[str, type[CpuModel]] = {
    **{f"not_divided_by_{name}": _miscounting(name, 1) for name in DIVISORS},
    **{f"divided_twice_by_{name}": _miscounting(name, -1) for name in DIVISORS},
    "unscaled_by_new_scale": _UnscaledByNewScale,
    "clipped_by_first_stage": _ClippedByFirstStage,
    "clipped_by_first_stage/smaller": _ClippedBySmallerStage,
    "adam_ahead": _AdamAhead,
    "groups_lost_at_resume": _GroupsLostAtResume,
    "step_count_shared": _StepCountShared,
    "step_count_shared/by_groups": _StepCountSharedByGroups,
    "buffers_updated_twice": _BuffersTwice,
    "buffers_never_updated": _BuffersStill,
}


def imitating(names: Sequence[str]) -> type[CpuModel]:
    """The CPU's model with all of these faults."""
    for name in names:
        if name not in MODELS:
            raise unknown("imitation", name, MODELS)
    faults = tuple(MODELS[each.name] for each in reversed(IMITATIONS) if each.name in names)
    return type("Imitating", faults, {}) if faults else CpuModel
