"""Exact zeros behind a mask, and life in front of it."""

from __future__ import annotations

from truestep.engine.measure.exact import identical
from truestep.engine.measure.floors import report
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.engine.views import Tensors
from truestep.findings import Finding, Verdict
from truestep.trace import State


def judge_masks(cpu: CpuModel, owner: CpuModel) -> Verdict:
    """Check that after each step the masks in force are those that `owner`'s run was given."""
    verdict = Verdict()
    masks = snapshots.given(owner.trace, "masks")
    on_weights = owner.spec.sparsity is not None
    for step in cpu.trace.steps:
        assert step.after is not None
        if on_weights and step.number <= owner.spec.prune_after:
            continue
        shown = snapshots.tensors(step.after, "masks")
        for name in shown:
            verdict.judged += 1
            if name not in masks or not identical(shown[name], masks[name]):
                kind = "other_mask" if name in masks else "mask_not_given"
                report(verdict, Finding.of(kind, ("mask", step.number, name)))
        if masks:
            _check_zeros(verdict, step.after, cpu, masks, on_weights)
        else:
            _check_unmasked(verdict, step.after, cpu)
    return verdict


def _momentum(state: State, cpu: CpuModel) -> Tensors:
    return snapshots.tensors(state, f"optimizer/{cpu.spec.algorithm.momentum_slot}")


def _check_zeros(
    verdict: Verdict, state: State, cpu: CpuModel, masks: Tensors, on_weights: bool
) -> None:
    masked = snapshots.tensors(state, "weights") if on_weights else _momentum(state, cpu)
    what = "weight" if on_weights else "momentum"
    for name, mask in masks.items():
        verdict.judged += 1
        where = ("mask", state.step, name)
        if name not in masked:
            report(verdict, Finding.of("nothing_to_mask", where, what=what))
        elif leaks := int((masked[name][~mask] != 0).sum()):
            count = int((~mask).sum())
            report(verdict, Finding.of("mask_leaks", where, leaks=leaks, masked=count, what=what))
        elif mask.all() or not (masked[name][mask] != 0).any():
            report(verdict, Finding.of("mask_proves_nothing", where, what=what))


def _check_unmasked(verdict: Verdict, state: State, cpu: CpuModel) -> None:
    momentum = _momentum(state, cpu)
    for name in cpu.workload.layout.maskable:
        verdict.judged += 1
        if name in momentum and (momentum[name] == 0).float().mean() > 0.25:
            report(verdict, Finding.of("masked_unasked", ("mask", state.step, name)))
