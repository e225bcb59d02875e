"""The band in which a long run's losses must stay. CPU runs of the same training give it."""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, Callable, Dict, Sequence, Tuple

import torch

from truestep.engine.checks import states
from truestep.engine.checks.runs.free_run import free_run
from truestep.engine.measure.floors import (
    BEYOND_REACH,
    LEAST_FLOOR,
    MARGIN,
    TWINS_TO_BE_SURE,
    run_twins,
)
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.trace import Step
from truestep.workloads.text import GptOnText

MOST_TWINS = 16
_TRAIN_POINTS = 50
_STAGES = {"train": "forward", "validation": "evaluation"}

Losses = Dict[Tuple[str, int], float]
"""Losses by curve and step."""
Feed = Callable[[str, int, float], None]
"""Is told each loss of a CPU run as it comes, with the run's name and the step."""


@dataclass
class Mark:
    """One point of a curve: the mean loss of a few steps, on the target and on the CPU."""

    curve: str
    steps: Sequence[int]
    loss: float = math.nan
    exact: float = math.nan
    floor: float = 0.0

    def mean(self, losses: Losses) -> float:
        return math.fsum(losses[self.curve, step] for step in self.steps) / len(self.steps)

    @property
    def limit(self) -> float:
        return MARGIN * self.floor

    @property
    def excess(self) -> float:
        error = abs(self.loss - self.exact)
        if not math.isfinite(error):
            return math.inf
        return error / self.limit if error else 0.0


class CpuRuns:
    """The exact run and the twins of one set-up, each made when it is first asked for."""

    def __init__(self, cpu: CpuModel, evaluate_at: Sequence[int], feed: Feed) -> None:
        assert isinstance(cpu.workload, GptOnText)
        self.cpu, self.workload, self._feed = cpu, cpu.workload, feed
        self._evaluate_at = evaluate_at
        start, digest = cpu.trace.start, hashlib.sha256()
        for name in cpu.parameters:
            digest.update(snapshots.updated_weights(start)[name].double().numpy().tobytes())
        kind: type = type(cpu)  # one that imitates a fault has runs of its own
        # Configurations that compute alike from one start share their runs.
        self._made = _store(
            kind,
            cpu.spec,
            cpu.numerics.describe(),
            self.workload.digest,
            digest.digest(),
            bool(snapshots.tensors(start, "masters")),
            start.loss_scale,
            tuple(evaluate_at),
        )

    def losses(self, twin: int | None) -> Losses:
        if twin not in self._made:
            self._made[twin] = self._run(twin)
        return self._made[twin]

    def _run(self, twin: int | None) -> Losses:
        cpu, losses = self.cpu, {}
        name = "CPU, float64" if twin is None else f"CPU, twin {twin + 1}"
        steps = [Step(n + 1, n, None, 0.0, None, None) for n in range(cpu.spec.total_steps)]
        validation = self.workload.validation_batch(cpu.spec)
        for number, step in enumerate(free_run(cpu, steps, twin), 1):
            losses["train", number] = float(step.loss)
            if number in self._evaluate_at:
                outcome = cpu.replay(step.weights, validation, twin=twin, training=False)
                losses["validation", number] = float(outcome.loss)
            self._feed(name, number, float(step.loss))
        if not all(map(math.isfinite, losses.values())):
            raise Unsupported("the CPU's own loss is not finite with these settings")
        return losses


@functools.lru_cache(maxsize=32)
def _store(*set_up: object) -> dict[int | None, Losses]:
    return {}


def judge_band(cpu: CpuModel, resumed: CpuModel, feed: Feed) -> Verdict:
    """Judge a run against the band. `resumed` goes on from the checkpoint that ends `cpu`'s run."""
    after = len(cpu.trace.steps)
    return judge_points(cpu, [*cpu.trace.points(), *resumed.trace.points(after)], after, feed)


def judge_points(
    cpu: CpuModel, points: Sequence[Sequence[Any]], resumed_after: int, feed: Feed
) -> Verdict:
    """Judge the whole run's `points` against the band. `cpu` shows the run's start."""
    verdict = Verdict()
    if not states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        return verdict
    losses = {(curve, step): loss for curve, step, loss in points if loss is not None}
    curves = _marks(losses, cpu.spec.total_steps)
    runs = CpuRuns(cpu, [m.steps[0] for m in curves.get("validation", ())], feed)
    marks = [mark for curve in curves.values() for mark in curve]
    for mark in marks:
        is_finite = all(math.isfinite(losses[mark.curve, step]) for step in mark.steps)
        mark.loss = mark.mean(losses) if is_finite else math.nan
        mark.exact = mark.mean(runs.losses(None))

    def is_settled(nudged: int) -> bool:
        worst = max(mark.excess for mark in marks)
        return worst <= 1 or (worst > BEYOND_REACH and nudged + 1 >= TWINS_TO_BE_SURE)

    verdict.twins = run_twins(lambda n: _widen(curves, runs.losses(n)), is_settled, MOST_TWINS - 1)
    verdict.judged = len(marks)
    verdict.closest = max((mark.excess for mark in marks if mark.excess <= 1), default=0.0)
    for name, curve in curves.items():
        verdict.curves[name] = [(m.steps[-1], m.loss) for m in curve]
        verdict.curves[f"CPU {name}, low"] = [(m.steps[-1], m.exact - m.limit) for m in curve]
        verdict.curves[f"CPU {name}, high"] = [(m.steps[-1], m.exact + m.limit) for m in curve]
        if any(mark.excess > 1 for mark in curve):
            verdict.findings.append(_departure(curve, curves["train"], resumed_after))
        lost = next((mark for mark in curve if not math.isfinite(mark.loss)), None)
        if lost and verdict.findings[-1].kind != "not_finite":
            where = (_STAGES[name], lost.steps[-1], f"{name} loss")
            verdict.findings.append(Finding.of("not_finite", where))
    _require_a_fall(verdict, runs, curves.get("validation", curves["train"])[-1])
    return verdict


def _marks(losses: Losses, steps: int) -> dict[str, list[Mark]]:
    """The marks of each curve.

    Training losses are averaged over a few steps, which lowers the noise and not a fault.
    """
    groups: dict[str, dict[int, list[int]]] = {}
    window = math.ceil(steps / _TRAIN_POINTS)
    for curve, step in sorted(losses):
        group = (step - 1) // window if curve == "train" else step
        groups.setdefault(curve, {}).setdefault(group, []).append(step)
    if "train" not in groups:
        raise Unsupported("the target fetched no loss")
    return {name: [Mark(name, group) for group in own.values()] for name, own in groups.items()}


def _widen(curves: dict[str, list[Mark]], twin: Losses) -> None:
    """Widen the floors by one twin's losses.

    A twin may cross the exact curve by chance, so the floor never shrinks along a curve.
    """
    floor = 0.0
    # One floor serves both curves: validation has too few points to measure its own noise.
    for mark in sorted((m for curve in curves.values() for m in curve), key=lambda m: m.steps[-1]):
        floor = max(floor, abs(mark.mean(twin) - mark.exact), LEAST_FLOOR * abs(mark.exact))
        mark.floor = max(mark.floor, floor)


def _departure(curve: Sequence[Mark], train: Sequence[Mark], resumed_after: int) -> Finding:
    outside = [mark for mark in curve if mark.excess > 1]
    first, name = outside[0], curve[0].curve
    where = (_STAGES[name], first.steps[-1], f"{name} loss")
    if not math.isfinite(first.loss):
        return Finding.of("not_finite", where)
    after_resume = [mark for mark in train if mark.steps[-1] > resumed_after][:2]
    if name == "validation" and all(mark.excess <= 1 for mark in train):
        why = cause("evaluation_alone")
    elif any(mark is first for mark in after_resume):
        why = cause("lost_at_resume", step=resumed_after)
    else:
        why = cause("see_loss_match")
    return Finding.of(
        "leaves_band",
        where,
        error=abs(first.loss / first.exact - 1),
        limit=first.limit / abs(first.exact),
        outside=len(outside),
        points=len(curve),
        loss=first.loss,
        low=first.exact - first.limit,
        high=first.exact + first.limit,
    ).because(why)


def _require_a_fall(verdict: Verdict, runs: CpuRuns, last: Mark) -> None:
    """The whole band must end below what token frequencies give, or staying in it proves little."""
    workload, spec = runs.workload, runs.cpu.spec
    if last.curve == "validation":
        batches = [workload.validation_batch(spec)]
    else:
        batches = [workload.batch(spec, step - 1) for step in last.steps]
    bar = workload.loss_by_frequency(torch.cat([batch.inputs["labels"] for batch in batches]))
    highest = last.exact + last.limit
    if highest >= bar and not verdict.findings:
        raise Unsupported(
            f"the target stays in the CPU's band, but that ends at up to {highest:.3f}, and token "
            f"frequencies alone give {bar:.3f}; this text or these settings teach too little"
        )
    if highest < bar <= last.loss:
        where = (_STAGES[last.curve], last.steps[-1], "learning")
        verdict.findings.append(Finding.of("does_not_learn", where, loss=last.loss, bar=bar))
        why = cause("does_not_learn", curve=last.curve, loss=last.loss, bar=bar)
        verdict.findings[0] = verdict.findings[0].because(why)
