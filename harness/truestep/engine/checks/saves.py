"""Saves, loads, handovers and exports, which must keep every bit."""

from __future__ import annotations

import dataclasses

from truestep.engine.checks import states
from truestep.engine.measure.exact import identical
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.findings import Finding, Verdict

_SAVED = ("weights", "masters", "optimizer", "progress")


def judge_saves(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    for saved in cpu.trace.checkpoints:
        sections = (*_SAVED, "masks")
        states.check_identical(verdict, "save", saved.after, saved.before, sections, "changed")
    return verdict


def judge_load(cpu: CpuModel, source: CpuModel, saved_state: str, weights_only: bool) -> Verdict:
    """Check that the state just after the load equals the state at the save."""
    verdict = Verdict()
    trace = cpu.trace
    if not states.check_weight_names(verdict, cpu, "load", trace.start):
        return verdict
    saved = next(c.before for c in source.trace.checkpoints if c.before.name == saved_state)
    built, at_save = snapshots.tensors(trace.built, "weights"), snapshots.tensors(saved, "weights")
    if all(name in at_save and identical(built[name], at_save[name]) for name in built):
        verdict.findings.append(
            Finding.of("equal_before_load", ("activity", saved.step, "weights"))
        )
    sections = ("weights",) if weights_only else _SAVED
    states.check_identical(verdict, "load", trace.start, saved, sections, "not_as_saved")
    if weights_only:
        # A stack may take the saved loss scale along, which does no harm.
        fresh = dataclasses.replace(trace.built, loss_scale=trace.start.loss_scale)
        states.check_progress(verdict, "load", trace.start, fresh)
    states.check_copies(verdict, cpu, trace.start, "load")
    states.check_replicas(verdict, cpu, trace.start)
    return verdict


def judge_same_state(cpu: CpuModel, other: CpuModel) -> Verdict:
    """Check that two runs end in one state, on every rank."""
    verdict = Verdict()
    ours, theirs = cpu.trace.final, other.trace.final
    states.check_identical(verdict, "load", ours, theirs, _SAVED, "not_as_saved")
    for rank in range(1, cpu.trace.ranks):
        states.check_identical(verdict, "load", ours, theirs, ["weights"], "not_as_saved", rank)
    return verdict


def judge_handover(cpu: CpuModel, source: CpuModel, saved_state: str) -> Verdict:
    verdict = Verdict(compared={"load": len(cpu.parameters) + len(cpu.buffers)})
    saved = next(c.before for c in source.trace.checkpoints if c.before.name == saved_state)
    given = snapshots.given(cpu.trace)
    held = snapshots.updated_weights(saved)
    for name in (*cpu.parameters, *cpu.buffers):
        where = ("load", saved.step, name)
        states.require_equal(verdict, where, given[name], held[name], "not_as_saved")
    return verdict


def judge_export(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    final = cpu.trace.final
    try:
        model, stray = cpu.workload.open_export(cpu.trace.export_folder)
    except Exception as error:  # whatever stops transformers from opening it is the finding
        where, problem = ("save", final.step, "export"), f"{type(error).__name__}: {error}"
        return Verdict([Finding.of("does_not_open", where, problem=problem)])
    for name in stray:
        verdict.findings.append(Finding.of("missing_or_extra", ("save", final.step, name)))
    opened, weights = model.state_dict(), snapshots.tensors(final, "weights")
    masters = snapshots.tensors(final, "masters")
    for name in (*cpu.parameters, *cpu.aliases):
        where, first_name = ("save", final.step, name), cpu.aliases.get(name, name)
        is_master = first_name in masters and identical(opened[name], masters[first_name])
        trained = (masters if is_master else weights)[first_name]
        states.require_equal(verdict, where, opened[name], trained, "differs_in_export")
    return verdict
