"""Comparisons with no noise in them: names, shapes, starting weights, ties, replicas, loads."""

from __future__ import annotations

from collections import ChainMap
from typing import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from truestep.findings import Finding, Verdict
from truestep.reference.floors import distance, norm, report, spacing
from truestep.reference.model import CpuModel
from truestep.tensorfile import TensorFile
from truestep.toolkit import DTYPES
from truestep.trace import State


def tensors(state: State | None, section: str, rank: int = 0) -> TensorFile:
    assert state is not None, "this comparison needs an observed run"
    return TensorFile.open(state.file(rank)).section(section)


def updated_weights(state: State | None) -> Mapping[str, Tensor]:
    """The tensors that the optimizer works on: masters where there are any."""
    return ChainMap(tensors(state, "masters"), tensors(state, "weights"))  # type: ignore[arg-type]


def identical(one: Tensor, other: Tensor) -> bool:
    if one.dtype != other.dtype:
        one, other = one.double(), other.double()
    return one.shape == other.shape and torch.equal(one, other)


def require_equal(
    verdict: Verdict,
    where: tuple[str, int, str],
    actual: Tensor,
    expected: Tensor,
    detail: str,
    rank: int | None = None,
) -> None:
    verdict.judged += 1
    if identical(actual, expected):
        return
    if actual.shape != expected.shape:
        detail = f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        report(verdict, Finding(*where, rank=rank, detail=detail))
    elif not bool(torch.isfinite(actual.double()).all()):
        report(verdict, Finding(*where, rank=rank, detail="is NaN or infinite"))
    else:
        size = norm(expected.double())
        error = distance(actual, expected) / size if size else None
        report(verdict, Finding(*where, error, 0.0, rank=rank, detail=detail))


def check_names(
    verdict: Verdict,
    stage: str,
    step: int,
    shown: Mapping[str, Tensor],
    required: Mapping[str, Tensor],
    optional: Iterable[str] = (),
) -> bool:
    """Report missing, extra and misshapen tensors. Return whether there were none."""
    problems = dict.fromkeys(set(shown) - set(required) - set(optional), "is not in the model")
    for name, tensor in required.items():
        if name not in shown:
            problems[name] = "is missing"
        elif (shape := shown[name].shape) != tensor.shape:
            problems[name] = f"has shape {tuple(shape)}, not {tuple(tensor.shape)}"
    for name in sorted(problems):
        report(verdict, Finding(stage, step, name, detail=problems[name]))
    return not problems


def check_weight_names(verdict: Verdict, cpu: CpuModel, stage: str, state: State) -> bool:
    required = {**cpu.parameters, **cpu.buffers}
    shown = tensors(state, "weights")
    return check_names(verdict, stage, state.step, shown, required, [*cpu.aliases, *cpu.unsaved])


def check_start(verdict: Verdict, cpu: CpuModel) -> None:
    """The new trainer holds what it was given, up to its declared types."""
    trace, numerics = cpu.trace, cpu.numerics
    given = TensorFile.open(trace.given_file).section("weights")
    weights, masters = tensors(trace.built, "weights"), tensors(trace.built, "masters")
    detail = "is not what the trainer was given"
    for name in (*cpu.parameters, *cpu.buffers):
        expected = given[name]
        is_frozen = name in cpu.parameters and name not in cpu.trainable
        # A stack may narrow only the tensors that it trains.
        if expected.is_floating_point() and not (is_frozen and identical(weights[name], expected)):
            declared = numerics.buffers if name in cpu.buffers else numerics.storage
            expected = expected.to(DTYPES[declared])
        require_equal(verdict, ("start", 0, name), weights[name], expected, detail)
        # A master may be the weight as given, or a wide copy of the rounded one.
        if name in masters and not identical(masters[name], given[name]):
            require_equal(verdict, ("start", 0, f"master {name}"), masters[name], expected, detail)


def check_copies(verdict: Verdict, cpu: CpuModel, state: State, stage: str) -> None:
    """Tied tensors are equal, and each working weight is its master, rounded."""
    weights, masters = tensors(state, "weights"), tensors(state, "masters")
    for alias, name in cpu.aliases.items():
        if alias in weights:
            detail = f"has come apart from {name}, to which it is tied"
            require_equal(
                verdict, (stage, state.step, alias), weights[alias], weights[name], detail
            )
    storage = DTYPES[cpu.numerics.storage]
    for name, master in masters.items():
        gap = (weights[name].double() - master.double()).abs()
        if not (cpu.numerics.stochastic_rounding and (gap <= spacing(master, storage)).all()):
            where = (stage, state.step, name)
            require_equal(verdict, where, weights[name], master.to(storage), "is not its master")


def check_replicas(verdict: Verdict, cpu: CpuModel, state: State) -> None:
    first = tensors(state, "weights")
    verdict.compared["replica"] = len(cpu.parameters)
    for rank in range(1, cpu.trace.ranks):
        other = tensors(state, "weights", rank)
        for name in cpu.parameters:
            where = ("replica", state.step, name)
            require_equal(verdict, where, other[name], first[name], "differs from rank 0", rank)


def check_identical(
    verdict: Verdict,
    stage: str,
    actual: State,
    expected: State,
    sections: Sequence[str],
    detail: str,
) -> None:
    """The sections of two states are equal bit for bit. "progress" stands for the counters."""
    for section in sections:
        if section == "progress":
            check_progress(verdict, stage, actual, expected)
            continue
        ours, theirs = tensors(actual, section), tensors(expected, section)
        prefix = "" if section == "weights" else f"{section}/"
        verdict.compared[stage] = verdict.compared.get(stage, 0) + len(theirs)
        for name in sorted({*ours, *theirs}):
            where = (stage, expected.step, prefix + name)
            if name in ours and name in theirs:
                require_equal(verdict, where, ours[name], theirs[name], detail)
            # Some optimizers make their state when built and others at the first step.
            elif section != "optimizer" or (ours if name in ours else theirs)[name].any():
                report(verdict, Finding(*where, detail="is new" if name in ours else "is missing"))


def check_progress(verdict: Verdict, stage: str, actual: State, expected: State) -> None:
    labels = {"step": "step", "position": "data position", "loss_scale": "loss scale"}
    for name, label in labels.items():
        ours, theirs = getattr(actual, name), getattr(expected, name)
        if ours != theirs:
            detail = f"is {ours:g}, not {theirs:g}"
            report(verdict, Finding(stage, expected.step, label, detail=detail))
