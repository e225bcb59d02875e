"""Wrong random numbers, and faults that come only now and then."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from truestep.frontends.selftest.kernels import Kernel, WrongKernel, _wrong
from truestep.frontends.selftest.planted import AfterStep, Planted
from truestep.spec import RunSpec
from truestep.trainer import Batch, Context, Trainer

_CALLS, _RUNS = itertools.count(1), itertools.count()
"""These outlive a trainer, so that a second run does not meet the fault where the first did."""
_UNSEEDED = torch.Generator().manual_seed(1)
_PERIOD = 4096


class ChancyKernel(WrongKernel):
    """The kernels of this module, which naming this class imports."""


@_wrong("normal_")
def narrow_normal(real: Kernel, x: Tensor, mean: float = 0, std: float = 1, **kwargs: Any) -> Any:
    return real(x, mean, 0.9 * std, **kwargs)


@_wrong("uniform_")
def counter_stuck(real: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    stuck = torch.Generator().manual_seed(1)
    return x.copy_(real(torch.empty(x.shape, dtype=x.dtype), *args, generator=stuck))


@_wrong("native_dropout")
def dropout_period(real: Kernel, x: Tensor, rate: float, train: bool) -> Any:
    places = torch.arange(x.numel(), device=x.device) % _PERIOD
    mask = real(x, rate, train)[1].flatten()[places].view(x.shape)
    return x * mask / (1 - rate), mask


@_wrong("randperm")
def seed_ignored(real: Kernel, count: int, **kwargs: Any) -> Any:
    order = torch.randperm(count, generator=_UNSEEDED)
    return order.to(kwargs.get("device"), kwargs.get("dtype"))


@_wrong("native_layer_norm")
def rare_call(real: Kernel, x: Tensor, *args: Any) -> Any:
    if x.dtype != torch.float32 or next(_CALLS) % 100:
        return None
    result, *statistics = real(x, *args)
    flipped = result.cpu().contiguous()
    flipped.view(-1).view(torch.int32)[0] ^= 1 << 21
    return (flipped.to(x.device), *statistics)


def _other_rows(trainer: Trainer, batch: Batch) -> Batch:
    other = trainer.context.workload.batch(trainer.spec, batch.index + 1)
    return dataclasses.replace(batch, inputs=other.inputs)


class BadRun(Planted):
    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        self._is_bad = next(_RUNS) % 5 == 0
        return super().build(model, spec, context)

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        super().run([_other_rows(self, b) if self._is_bad else b for b in batches], after_step)


class BadStep(Planted):
    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        self._tries: collections.Counter[int] = collections.Counter()
        return super().build(model, spec, context)

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        given = []
        for batch in batches:
            self._tries[batch.index] += 1
            given.append(batch if self._tries[batch.index] % 3 else _other_rows(self, batch))
        super().run(given, after_step)
