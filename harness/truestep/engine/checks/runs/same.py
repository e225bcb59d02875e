"""A target against itself: two runs that should be one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import torch
from torch import Tensor

from truestep.engine.checks import states
from truestep.engine.checks.runs.free_run import FreeStep, free_run
from truestep.engine.checks.updates import judge_updates
from truestep.engine.measure.exact import identical
from truestep.engine.measure.floors import (
    FLOAT32_EPSILON,
    Gauge,
    distance,
    norm,
    report,
    settle,
    tally,
)
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.findings import Finding, Verdict
from truestep.trace import State, Trace


@dataclass
class _Pair:
    stage: str
    step: int
    name: str
    actual: Tensor
    expected: Tensor

    def of(self, step: FreeStep) -> Tensor | None:
        if self.stage == "forward":
            return step.loss
        return (step.gradients if self.stage == "gradient" else step.weights).get(self.name)


def judge_same(actual: CpuModel, expected: CpuModel, bit_exact: bool) -> Verdict:
    """Compare two runs. Unequal bits must lie within what rounding does to a free-running CPU."""
    verdict = Verdict()
    ours, theirs = actual.trace, expected.trace
    if not all(
        states.check_weight_names(verdict, cpu, "start", cpu.trace.built)
        for cpu in (actual, expected)
    ):
        return verdict
    for one, other in zip(ours.steps, theirs.steps):
        if (one.number, one.batch) != (other.number, other.batch):
            finding = Finding.of(
                "other_batch",
                ("load", other.number, "progress"),
                step=one.number,
                batch=one.batch,
                right_step=other.number,
                right_batch=other.batch,
            )
            verdict.findings.append(finding)
            return verdict
    for one_state, other_state in _states(ours, theirs):
        states.check_progress(verdict, "update", one_state, other_state)
    verdict.bit_exact = True
    for pair in _pairs(actual, expected):
        verdict.judged += 1
        if not identical(pair.actual, pair.expected):
            verdict.bit_exact = False
            if bit_exact:
                where = (pair.stage, pair.step, pair.name)
                states.require_equal(verdict, where, pair.actual, pair.expected, "not_bit_exact")
    if not verdict.bit_exact and not bit_exact:
        verdict.judged = 0
        _judge_within_noise(verdict, actual, expected)
        # Free-running weights drift, so a lost moment shows best in the run's own updates.
        # An optimizer that is wrong in the unbroken run too is no fault of the checkpoint.
        is_observed = actual.shows_gradients and ours.steps[0].after and theirs.steps[0].after
        if ours.resumed_from and is_observed and not judge_updates(expected).findings:
            own_updates = judge_updates(actual)
            for finding in own_updates.findings:
                report(verdict, finding)
            verdict.judged += own_updates.judged
    return verdict


def _states(ours: Trace, theirs: Trace) -> list[tuple[State, State]]:
    """The states that both runs showed: after each step, or else at the end."""
    both = [(a.after, b.after) for a, b in zip(ours.steps, theirs.steps) if a.after and b.after]
    return both or [(ours.steps[-1].after or ours.final, theirs.steps[-1].after or theirs.final)]


def _pairs(actual: CpuModel, expected: CpuModel) -> Iterator[_Pair]:
    for one, other in zip(actual.trace.steps, expected.trace.steps):
        if one.loss is not None and other.loss is not None:
            losses = (torch.tensor(step.loss, dtype=torch.float64) for step in (one, other))
            yield _Pair("forward", other.number, "loss", *losses)
    for one_state, other_state in _states(actual.trace, expected.trace):
        step = other_state.step
        ours, theirs = (snapshots.tensors(s, "gradients") for s in (one_state, other_state))
        if ours and theirs and step != expected.spec.overflow_step:
            for name in expected.trainable:
                if name in ours or name in theirs:
                    zero = torch.zeros(expected.parameters[name].shape)
                    yield _Pair(
                        "gradient", step, name, ours.get(name, zero), theirs.get(name, zero)
                    )
        old, new = (snapshots.updated_weights(s) for s in (one_state, other_state))
        for name in (*expected.parameters, *expected.buffers):
            stage = "buffer" if name in expected.buffers else "update"
            yield _Pair(stage, step, name, old[name], new[name])


def _judge_within_noise(verdict: Verdict, actual: CpuModel, expected: CpuModel) -> None:
    steps = snapshots.history(expected.trace)
    origin = expected.origin()
    exact = {s.number: free for s, free in zip(steps, free_run(origin, steps, None))}
    first = snapshots.updated_weights(expected.trace.steps[0].before or expected.trace.start)
    measured = []
    for pair in _pairs(actual, expected):
        where = (pair.stage, pair.step, pair.name)
        if not pair.expected.is_floating_point():
            states.require_equal(verdict, where, pair.actual, pair.expected, "differs")
        elif pair.stage == "update":
            start = first[pair.name].double()
            floor = FLOAT32_EPSILON * norm(pair.expected)
            moved = (tensor.double() - start for tensor in (pair.actual, pair.expected))
            measured.append((pair, Gauge.measure(*where, next(moved), next(moved), floor)))
        else:
            measured.append((pair, Gauge.measure(*where, pair.actual, pair.expected)))

    def run_twin(twin: int) -> None:
        free = {s.number: step for s, step in zip(steps, free_run(origin, steps, twin))}
        for pair, gauge in measured:
            noisy, right = pair.of(free[pair.step]), pair.of(exact[pair.step])
            if noisy is not None and right is not None:
                # Both runs are noisy, and each may be as far from exact as a twin is.
                gauge.widen(2 * distance(noisy, right))

    gauges = [gauge for _, gauge in measured]
    verdict.twins += settle(gauges, run_twin, expected.workload.smooth)
    tally(verdict, sorted(gauges, key=lambda gauge: gauge.step))
