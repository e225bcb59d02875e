"""Faults in what a step is given: its settings, its rows, and how much each gradient weighs."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.frontends.selftest.planted import AfterStep, Planted
from truestep.optimizers import ADAMW
from truestep.spec import RunSpec
from truestep.trainer import Batch, Context, Trainer

_GAIN = "planted_gain"


class Misread(Planted):
    """A trainer whose stack is set up otherwise than the spec says."""

    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        is_last = context.rank == context.ranks - 1
        changes: Mapping[str, Mapping[str, Any]] = {
            "whole_batch": {"micro_batch": spec.micro_batch * spec.accumulation, "accumulation": 1},
            "shard_norm": {"clip": spec.clip and spec.clip * 2**0.5},
            "clips_unasked": {"clip": spec.clip or (1.0 if spec.algorithm == ADAMW else None)},
            "rank_rate": {"lr": spec.rate * (1.02 if is_last else 1)},
            "default_beta1": {"betas": (0.9, spec.betas[1])},
            "default_beta2": {"betas": (spec.betas[0], 0.999)},
            "long_warmup": {"warmup_steps": spec.warmup_steps + 1},
        }
        named = isinstance(self.setting, str)
        self.misread = spec.replace(**(changes[self.setting] if named else self.setting))
        example = self._as_misread(context.example)
        return self.real(model, self.misread, dataclasses.replace(context, example=example))

    def _as_misread(self, batch: Batch) -> Batch:
        return dataclasses.replace(batch, spec=self.misread)

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        super().run([self._as_misread(batch) for batch in batches], after_step)

    def evaluate(self, batch: Batch) -> float:
        return self.inner.evaluate(self._as_misread(batch))


class RowsChanged(Planted):
    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        changed = [{n: self._changed(n, t) for n, t in b.inputs.items()} for b in batches]
        super().run([Batch(b.index, i, b.spec) for b, i in zip(batches, changed)], after_step)

    def _changed(self, name: str, tensor: Tensor) -> Tensor:
        if self.setting == "padding_attended":
            return torch.ones_like(tensor) if name == "attention_mask" else tensor
        grid: Tensor = tensor.unflatten(0, (self.spec.accumulation, self.spec.replicas, -1))
        first = grid[:1] if self.setting == "same_rows" else grid[:, :1]
        return first.expand_as(grid).reshape(tensor.shape).contiguous()


def _with_gain(loss: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """`loss` with its gradient multiplied by the gain, in fixed point, which no stack narrows."""
    gain = inputs[_GAIN].float().mean() / 2**20
    return loss.detach() + (loss - loss.detach()) * gain.to(loss.dtype)


def _size(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in batch.inputs.values())


class Gain(Planted):
    """A trainer that multiplies each micro-batch's gradient by a number that comes with its rows.

    It is part of the graph, so it works where a stack compiles the step or owns the loop.
    """

    _first_size = 0

    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        kind: Any = type(model)

        def forward(module: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
            own = {name: tensor for name, tensor in inputs.items() if name != _GAIN}
            return _with_gain(kind.forward(module, own), inputs)

        def stages(model: nn.Module) -> Any:
            links, loss = type(workload).stages(workload, model)
            return links, lambda output, inputs: _with_gain(loss(output, inputs), inputs)

        members = {"forward": forward, "__module__": kind.__module__}
        model.__class__ = type(kind.__name__, (kind,), members)
        workload: Any = context.workload  # no copy, since a trainer may compile its `loss`
        workload.stages = stages
        example = self.gained(context.example, 1.0)
        changed = dataclasses.replace(context, example=example)
        # A graph of its own, for a plugin that keeps compiled steps by their spec.
        return self.real(model, spec.with_variant("planted", "gain"), changed)

    def gained(self, batch: Batch, gain: Tensor | float) -> Batch:
        spec = batch.spec
        grid = torch.ones(spec.accumulation, spec.replicas, spec.micro_batch) * gain
        column = (grid.flatten() * 2**20).round().int()
        return Batch(batch.index, {**batch.inputs, _GAIN: column}, spec)

    def _gain(self, batch: Batch) -> Tensor | float:
        spec = batch.spec
        turn = torch.arange(spec.accumulation).view(-1, 1, 1)
        replica = torch.arange(spec.replicas).view(1, -1, 1)
        gains: Mapping[str, Tensor | float] = {
            "summed": spec.accumulation,
            "averaged_twice": 1 / spec.accumulation,
            "summed_over_replicas": spec.replicas,
            "unscaled_twice": 1 / spec.first_loss_scale,
            "one_percent": 1.01,
            "late_halving": 0.5 if batch.index == 2 else 1.0,
            "tenth_step": 0.5 if batch.index % 10 == 9 else 1.0,
            "last_only": turn == spec.accumulation - 1,
            "first_lost": turn > 0,
            "not_reduced": (replica == 0) * spec.replicas,
            "first_size": self._first_size / _size(batch),
            "race": 1.0 if self.context.observed else 1.05,
        }
        return gains.get(self.setting, 1.0)

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        self._first_size = self._first_size or _size(batches[0])
        super().run([self.gained(batch, self._gain(batch)) for batch in batches], after_step)

    def evaluate(self, batch: Batch) -> float:
        return self.inner.evaluate(self.gained(batch, 1.0))

    def step_on_zeros(self) -> None:
        batch = self.gained(self.context.example, 0.0)
        self.inner.run([batch] * self.spec.device_iterations, lambda loss: None)


class HiddenStep(Gain):
    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.step_on_zeros()


class ZeroGradients(Planted):
    def gradients(self) -> Mapping[str, Tensor]:
        return {name: torch.zeros_like(tensor) for name, tensor in self.inner.gradients().items()}


class TrainingEvaluation(Planted):
    def evaluate(self, batch: Batch) -> float:
        loss = self.inner.evaluate(batch)
        self.inner.run([batch], lambda loss: None)
        return loss
