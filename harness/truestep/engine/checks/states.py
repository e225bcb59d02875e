"""Comparisons with no noise in them: names, shapes, starting weights, ties, replicas, loads."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from torch import Tensor

from truestep.engine.measure.exact import Where, identical, unequal
from truestep.engine.measure.floors import report, spacing
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers.snapshots import given, shape_in, tensors
from truestep.findings import Finding, Verdict
from truestep.toolkit import DTYPES
from truestep.trace import State


def require_equal(
    verdict: Verdict, where: Where, actual: Tensor, expected: Tensor, kind: str, **more: Any
) -> None:
    verdict.judged += 1
    report(verdict, unequal(where, actual, expected, kind, **more))


def check_names(
    verdict: Verdict,
    stage: str,
    step: int,
    shown: Mapping[str, Tensor],
    required: Mapping[str, Tensor],
    optional: Iterable[str] = (),
) -> bool:
    """Report missing, extra and misshapen tensors. Return whether there were none."""
    extra = set(shown) - set(required) - set(optional)
    problems = [Finding.of("extra", (stage, step, name)) for name in extra]
    for name, tensor in required.items():
        if name not in shown:
            problems.append(Finding.of("missing", (stage, step, name)))
        elif (found := shape_in(shown, name)) != (right := tuple(tensor.shape)):
            problems.append(
                Finding.of("wrong_shape", (stage, step, name), found=found, right=right)
            )
    for problem in sorted(problems, key=lambda finding: finding.tensor):
        report(verdict, problem)
    return not problems


def check_weight_names(verdict: Verdict, cpu: CpuModel, stage: str, state: State) -> bool:
    required = {**cpu.parameters, **cpu.buffers}
    shown = tensors(state, "weights")
    return check_names(verdict, stage, state.step, shown, required, [*cpu.aliases, *cpu.unsaved])


def check_start(verdict: Verdict, cpu: CpuModel, buffers_only: bool = False) -> None:
    """Check that the new trainer holds what it was given, up to its declared types."""
    trace, numerics = cpu.trace, cpu.numerics
    start = given(trace)
    weights, masters = tensors(trace.built, "weights"), tensors(trace.built, "masters")
    for name in cpu.buffers if buffers_only else (*cpu.parameters, *cpu.buffers):
        is_frozen = name in cpu.parameters and name not in cpu.trainable
        if is_frozen and name not in masters and weights.shares(name, start):
            continue
        expected = start[name]
        # A stack may narrow only the tensors that it trains.
        if expected.is_floating_point() and not (is_frozen and identical(weights[name], expected)):
            declared = numerics.buffers if name in cpu.buffers else numerics.storage
            expected = expected.to(DTYPES[declared])
        require_equal(verdict, ("start", 0, name), weights[name], expected, "not_as_given")
        # A master may be the weight as given, or a wide copy of the rounded one.
        if name in masters and not identical(masters[name], start[name]):
            where = ("start", 0, f"master {name}")
            require_equal(verdict, where, masters[name], expected, "not_as_given")


def check_copies(verdict: Verdict, cpu: CpuModel, state: State, stage: str) -> None:
    """Check that tied tensors are equal, and that each working weight is its master, rounded."""
    weights, masters = tensors(state, "weights"), tensors(state, "masters")
    for alias, name in cpu.aliases.items():
        if alias in weights:
            where = (stage, state.step, alias)
            require_equal(verdict, where, weights[alias], weights[name], "untied", other=name)
    storage = DTYPES[cpu.numerics.storage]
    for name, master in masters.items():
        gap = (weights[name].double() - master.double()).abs()
        if not (cpu.numerics.stochastic_rounding and (gap <= spacing(master, storage)).all()):
            where = (stage, state.step, name)
            require_equal(verdict, where, weights[name], master.to(storage), "not_its_master")


def check_replicas(verdict: Verdict, cpu: CpuModel, state: State) -> None:
    first = tensors(state, "weights")
    verdict.compared["replica"] = len(cpu.parameters)
    for rank in range(1, cpu.trace.ranks):
        other = tensors(state, "weights", rank)
        for name in cpu.parameters:
            where = ("replica", state.step, name)
            require_equal(verdict, where, other[name], first[name], "unlike_rank_0", rank=rank)


def check_identical(
    verdict: Verdict,
    stage: str,
    actual: State,
    expected: State,
    sections: Sequence[str],
    kind: str,
    rank: int = 0,
) -> None:
    """Check that two states' sections are equal bit for bit. "progress" means the counters."""
    for section in sections:
        if section == "progress":
            check_progress(verdict, stage, actual, expected)
            continue
        ours, theirs = tensors(actual, section, rank), tensors(expected, section, rank)
        prefix = "" if section == "weights" else f"{section}/"
        verdict.compared[stage] = verdict.compared.get(stage, 0) + len(theirs)
        for name in sorted({*ours, *theirs}):
            where = (stage, expected.step, prefix + name)
            if name in ours and name in theirs:
                require_equal(verdict, where, ours[name], theirs[name], kind, rank=rank or None)
            # Some optimizers make their state when built and others at the first step.
            elif section != "optimizer" or (ours if name in ours else theirs)[name].any():
                report(verdict, Finding.of("new" if name in ours else "missing", where))


def check_progress(verdict: Verdict, stage: str, actual: State, expected: State) -> None:
    labels = {"step": "step", "position": "data position", "loss_scale": "loss scale"}
    for name, label in labels.items():
        ours, theirs = getattr(actual, name), getattr(expected, name)
        if ours != theirs:
            where = (stage, expected.step, label)
            report(verdict, Finding.of("other_number", where, found=ours, right=theirs))


def judge_replicas(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    for state in (cpu.trace.start, *(step.after for step in cpu.trace.steps if step.after)):
        check_replicas(verdict, cpu, state)
    return verdict
