"""CPU models with a known fault of a stack. What still differs from one is another fault."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truestep.engine.measure.exact import identical
from truestep.engine.measure.floors import distance
from truestep.engine.oracles.model import CpuModel, StepOutcome
from truestep.engine.oracles.optimizer import CpuOptimizer
from truestep.engine.readers import snapshots
from truestep.errors import unknown
from truestep.findings.imitated import DIVISORS, Imitation, known
from truestep.imports import resolve_class
from truestep.toolkit import DTYPES
from truestep.trace import State
from truestep.trainer import Batch

Weights = Mapping[str, Tensor]


class ImitatingModel(CpuModel):
    """The CPU's model with one fault, which a subclass puts into `replay` or `optimizer`.

    Both must build on `super()`, since the imitations of several faults are combined.
    """

    def states_around(self, batch: Batch) -> tuple[State, State] | None:
        """The target's states before and after the step on this batch, if it was observed."""
        step = next((step for step in self.trace.steps if step.batch == batch.index), None)
        return (step.before, step.after) if step and step.before and step.after else None

    @staticmethod
    def scaled(outcome: StepOutcome, factor: float) -> StepOutcome:
        """`outcome` with every gradient multiplied by `factor`."""
        gradients = {name: gradient * factor for name, gradient in outcome.gradients.items()}
        return dataclasses.replace(outcome, gradients=gradients)

    @staticmethod
    def mixed(slip: type[CpuOptimizer], right: CpuOptimizer) -> CpuOptimizer:
        """`right`, which may be another imitation's, with the methods that `slip` overrides."""
        kind: type[CpuOptimizer] = type(slip.__name__, (slip, type(right)), {})
        return kind(right.spec, right.numerics, right.momentum_masks, right.is_twin)


def _miscounting(divisor: str, power: int) -> type[CpuModel]:
    class Miscounting(ImitatingModel):
        def replay(self, weights: Weights, batch: Batch, **how: Any) -> StepOutcome:
            count = DIVISORS[divisor](self.spec)
            if divisor == "loss_scale":
                around = self.states_around(batch)
                count = around[0].loss_scale if around else count
                if power < 0:
                    how["loss_scale"] = 1.0  # the loss may never have had it, and so underflows
            return self.scaled(super().replay(weights, batch, **how), count**power)

    return Miscounting


class _AdamAhead(ImitatingModel):
    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        given = snapshots.given(self.origin().trace)
        storage, stepped = DTYPES[self.numerics.storage], set()

        class Ahead(CpuOptimizer):
            def update(
                self, name: str, weight: Tensor, gradient: Tensor | None, clip: float
            ) -> Tensor:
                if name not in stepped and (gradient is not None or self.numerics.unused_get_zeros):
                    stepped.add(name)
                    super().update(name, given[name].to(storage), torch.zeros_like(weight), 1.0)
                return super().update(name, weight, gradient, clip)

        return self.mixed(Ahead, super().optimizer(is_twin))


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


class _BuffersTwice(ImitatingModel):
    """Updates buffers twice, in the modules whose count of batches shows it."""

    def replay(self, weights: Weights, batch: Batch, **how: Any) -> StepOutcome:
        outcome = super().replay(weights, batch, **how)
        if (around := self.states_around(batch)) is None:
            return outcome
        shown, micro_batches = snapshots.tensors(around[1], "weights"), batch.micro_batches(0)

        def after(order: Sequence[int], twin: int | None) -> dict[str, Tensor]:
            rows = {n: torch.cat([micro_batches[turn][n] for turn in order]) for n in batch.inputs}
            longer = Batch(
                batch.index, rows, batch.spec.replace(accumulation=len(order), replicas=1)
            )
            forward_only = [[0.0] * len(order)]
            return CpuModel.replay(self, weights, longer, twin=twin, shares=forward_only).buffers

        exact = [(order, after(order, None)) for order in _passes(len(micro_batches))]
        for counter, right in outcome.buffers.items():
            if right.is_floating_point() or identical(shown[counter], right):
                continue
            owner = counter.rpartition(".")[0]
            names = [name for name in self.buffers if name.rpartition(".")[0] == owner]
            misfits = [sum(distance(shown[n], found[n]) for n in names) for _, found in exact]
            order, twice = exact[misfits.index(min(misfits))]
            twice = twice if how.get("twin") is None else after(order, how["twin"])
            outcome.buffers.update({name: twice[name] for name in names})
        return outcome


class _BuffersStill(ImitatingModel):
    """Never updates the buffers that the target left exactly as they were."""

    def replay(self, weights: Weights, batch: Batch, **how: Any) -> StepOutcome:
        outcome = super().replay(weights, batch, **how)
        if around := self.states_around(batch):
            shown = snapshots.tensors(around[1], "weights")
            still = [name for name in self.buffers if identical(shown[name], weights[name])]
            outcome.buffers.update({name: weights[name] for name in still})
        return outcome


MODELS: Mapping[str, type[CpuModel]] = {
    **{f"not_divided_by_{name}": _miscounting(name, 1) for name in DIVISORS},
    **{f"divided_twice_by_{name}": _miscounting(name, -1) for name in DIVISORS},
    "adam_ahead": _AdamAhead,
    "buffers_updated_twice": _BuffersTwice,
    "buffers_never_updated": _BuffersStill,
}


def _model_of(imitation: Imitation) -> type[CpuModel]:
    if not imitation.model:
        return MODELS[imitation.name]
    return resolve_class(imitation.model, ImitatingModel, f"the model of {imitation.name}")


def imitating(names: Sequence[str]) -> type[CpuModel]:
    """The CPU's model with all of these faults."""
    choices = {each.name: each for each in known()}
    for name in names:
        if name not in choices:
            raise unknown("imitation", name, choices)
    faults = tuple(_model_of(choices[name]) for name in reversed(choices) if name in names)
    return type("Imitating", faults, {}) if faults else CpuModel
