"""What a rule has to go on: a check's first findings, and the traces behind them."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, Sequence

from torch import Tensor, nn

from truestep.engine.checks.steps import clip_shown, shown_gradients
from truestep.engine.measure.floors import distance, norm
from truestep.engine.oracles.model import CpuModel, StepOutcome
from truestep.engine.oracles.taped import Oracle
from truestep.errors import Unsupported
from truestep.findings import Finding
from truestep.trace import Step
from truestep.trainer import Batch


@dataclass(frozen=True)
class Evidence:
    check: str
    """The check's id, such as `gradients`."""
    models: list[CpuModel]
    settings: Mapping[str, Any]
    findings: list[Finding]
    """All the check's findings, in the order of their steps and stages."""

    @property
    def cpu(self) -> CpuModel:
        return self.models[0]

    @property
    def stage(self) -> str:
        return self.findings[0].stage

    @property
    def number(self) -> int:
        return self.findings[0].step

    @property
    def step(self) -> Step:
        for step in self.cpu.trace.steps:
            if step.number == self.number:
                return step
        raise Unsupported("the first finding belongs to no step")

    def replay(
        self, batch: Batch | None = None, shares: Sequence[Sequence[float]] | None = None
    ) -> StepOutcome:
        """The first bad step in float64, on its own batch or on another."""
        if batch is None:
            return self._oracle.outcome(shares=shares)
        if self._oracle.is_taped:
            raise Unsupported("a tape holds only its own rows")
        masks = self.cpu.weight_masks(self.number)
        return self.cpu.replay(self._oracle.weights, batch, masks=masks, shares=shares)

    @functools.cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self.cpu, self.step)

    @functools.cached_property
    def exact(self) -> StepOutcome:
        """What the first bad step should have given, which most rules ask for."""
        return self.replay()

    def first(self, stage: str | None = None) -> list[Finding]:
        """The findings of the first bad step, at its first bad stage or at the one given."""
        where = (self.number, stage or self.stage)
        return [finding for finding in self.findings if (finding.step, finding.stage) == where]

    @functools.cached_property
    def shown(self) -> Mapping[str, Tensor]:
        """The target's gradients at the first bad step."""
        return shown_gradients(self.cpu, self.step)[0]

    def measured(self) -> list[Finding]:
        """The findings on the first bad step's gradients that have an error and a limit."""
        return [finding for finding in self.first("gradient") if finding.limit]

    def telling(self) -> list[Finding]:
        """The findings on the first bad step's gradients that tell of the fault.

        What is off only since a bad gradient changed the clipping is left out.
        """
        over = self.first("gradient")
        if clip_shown(self.cpu, self.exact) == 1:
            return over
        counts = collections.Counter(round(f.factor, 3) for f in over if f.factor)
        shared = counts.most_common(1)[0][0] if counts else math.nan
        return [f for f in over if not (f.factor and abs(f.factor - shared) < 2e-3)]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return distance(actual, expected) / (norm(expected) or 1.0)


def nearest_multiple(actual: Tensor, of: Tensor) -> tuple[float, float]:
    """The factor that brings `of` nearest to `actual`, and the relative error that is left."""
    factor = float((actual.double() * of.double()).sum()) / (norm(of) ** 2 or 1.0)
    return factor, relative_error(actual, of.double() * factor)


def common_owner(names: Iterable[str]) -> str:
    """The one tensor, or the innermost module that holds them all; empty for the whole model."""
    levels = zip(*(name.split(".") for name in names))
    return ".".join(level[0] for level in itertools.takewhile(lambda x: len(set(x)) == 1, levels))


def labelled(model: nn.Module, module: str) -> str:
    """A module's name with its class, since a name such as `0` says nothing."""
    return f"{module or 'the model'} ({type(model.get_submodule(module)).__name__})"
