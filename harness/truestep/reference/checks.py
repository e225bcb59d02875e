"""The comparisons that pytest can ask the reference worker for."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Mapping, Sequence

from truestep.findings import Finding, Verdict
from truestep.imports import resolve
from truestep.reference import states
from truestep.reference.model import CpuModel
from truestep.tensorfile import TensorFile
from truestep.trace import Trace
from truestep.worker.serve import Rank

_SAVED = ("weights", "masters", "optimizer", "progress")


def judge(
    this: Rank, check: str, traces: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Call `check` with a `CpuModel` for each trace."""
    verdict: Verdict = resolve(check)(*open_models(this, traces), **settings)
    return verdict.to_json()


def open_models(this: Rank, traces: Sequence[Mapping[str, Any]]) -> list[CpuModel]:
    views = [Trace.read(Path(trace["folder"])).only(trace["steps"]) for trace in traces]
    return [CpuModel(view, this.threads) for view in views]


def judge_replicas(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    for state in (cpu.trace.start, *(step.after for step in cpu.trace.steps if step.after)):
        states.check_replicas(verdict, cpu, state)
    return verdict


def judge_saves(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    for saved in cpu.trace.checkpoints:
        sections = (*_SAVED, "masks")
        states.check_identical(verdict, "save", saved.after, saved.before, sections, "was changed")
    return verdict


def judge_load(cpu: CpuModel, source: CpuModel, saved_state: str, weights_only: bool) -> Verdict:
    """The state just after the load equals the state at the save."""
    verdict = Verdict()
    trace = cpu.trace
    if not states.check_weight_names(verdict, cpu, "load", trace.start):
        return verdict
    saved = next(c.before for c in source.trace.checkpoints if c.before.name == saved_state)
    built, at_save = states.tensors(trace.built, "weights"), states.tensors(saved, "weights")
    if all(name in at_save and states.identical(built[name], at_save[name]) for name in built):
        detail = "were equal before the load, so it proves nothing"
        verdict.findings.append(Finding("activity", saved.step, "weights", detail=detail))
    sections = ("weights",) if weights_only else _SAVED
    states.check_identical(verdict, "load", trace.start, saved, sections, "is not as it was saved")
    if weights_only:
        # A stack may take the saved loss scale along, which does no harm.
        fresh = dataclasses.replace(trace.built, loss_scale=trace.start.loss_scale)
        states.check_progress(verdict, "load", trace.start, fresh)
    states.check_copies(verdict, cpu, trace.start, "load")
    states.check_replicas(verdict, cpu, trace.start)
    return verdict


def judge_handover(cpu: CpuModel, source: CpuModel, saved_state: str) -> Verdict:
    verdict = Verdict(compared={"load": len(cpu.parameters) + len(cpu.buffers)})
    saved = next(c.before for c in source.trace.checkpoints if c.before.name == saved_state)
    given = TensorFile.open(cpu.trace.given_file).section("weights")
    held = states.updated_weights(saved)
    for name in (*cpu.parameters, *cpu.buffers):
        where = ("load", saved.step, name)
        states.require_equal(verdict, where, given[name], held[name], "is not as it was saved")
    return verdict


def judge_export(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    final = cpu.trace.final
    try:
        model, stray = cpu.workload.open_export(cpu.trace.export_folder)
    except Exception as error:  # whatever stops transformers from opening it is the finding
        detail = f"does not open: {type(error).__name__}: {error}"
        return Verdict([Finding("save", final.step, "export", detail=detail)])
    for name in stray:
        verdict.findings.append(Finding("save", final.step, name, detail="is missing or extra"))
    opened, weights = model.state_dict(), states.tensors(final, "weights")
    masters = states.tensors(final, "masters")
    for name in (*cpu.parameters, *cpu.aliases):
        where, first_name = ("save", final.step, name), cpu.aliases.get(name, name)
        is_master = first_name in masters and states.identical(opened[name], masters[first_name])
        trained = (masters if is_master else weights)[first_name]
        states.require_equal(verdict, where, opened[name], trained, "differs in the export")
    return verdict
