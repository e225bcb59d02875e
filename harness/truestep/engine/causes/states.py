"""Why a state is not what it should be: at the start, around a save, after a load."""

from __future__ import annotations

from typing import Iterable

import torch
from torch import Tensor

from truestep.engine.causes.evidence import Evidence, common_owner, nearest_multiple
from truestep.engine.measure.exact import identical, rounded_to
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.findings.causes import Cause, cause
from truestep.optimizers import LAMB
from truestep.trace import State

Pairs = Iterable["tuple[Tensor, Tensor]"]
_COUNTERS = ("step", "data position", "loss scale")


def _how_changed(pairs: Pairs) -> Cause | None:
    pairs = list(pairs)
    if not pairs:
        return None
    if narrow := rounded_to(pairs):
        return cause("through_bf16" if narrow == "bf16" else "through_fp16")
    if all(identical(*(t.flatten().sort().values for t in pair)) for pair in pairs):
        return cause("strides_ignored")
    return None


def at_the_start(evidence: Evidence) -> Cause | None:
    given, built = (
        snapshots.given(evidence.cpu.trace),
        snapshots.updated_weights(evidence.cpu.trace.built),
    )
    names = [finding.tensor.rpartition(" ")[2] for finding in evidence.first()]
    names = [name for name in names if name in built and name in given]
    if names and all(_only_decayed(evidence.cpu, name, given[name]) for name in names):
        return cause("decayed_by_hidden_step")
    return _how_changed((built[name], given[name]) for name in names)


def _only_decayed(cpu: CpuModel, name: str, given: Tensor) -> bool:
    """Whether a weight moved by no more than one step's decay, from its given or stored value."""
    built = cpu.trace.built
    working, master = (
        snapshots.tensors(built, "weights")[name],
        snapshots.updated_weights(built)[name],
    )
    rate, decay = cpu.spec.hyperparameters(given.ndim)
    most = 1.05 * rate * (1.0 if cpu.spec.algorithm == LAMB else decay)
    fits = (nearest_multiple(master, start) for start in (given, given.to(working.dtype)))
    is_decayed = any(0 < 1 - factor <= most and left < 1e-6 for factor, left in fits)
    # The hidden step may or may not reach the working copy.
    return is_decayed and any(identical(working, t.to(working.dtype)) for t in (master, given))


def _saved(evidence: Evidence) -> State:
    checkpoints = evidence.models[1].trace.checkpoints
    return next(c.before for c in checkpoints if c.before.name == evidence.settings["saved_state"])


def changed_on_the_way(evidence: Evidence) -> Cause | None:
    given, held = snapshots.given(evidence.cpu.trace), snapshots.updated_weights(_saved(evidence))
    names = [finding.tensor for finding in evidence.first()]
    if why := _how_changed((given[name], held[name]) for name in names):
        return why
    source = evidence.models[1]
    other = source.workload.build(source.spec.with_other_weights()).state_dict()
    if all(identical(given[name], other[name]) for name in names):
        return cause("weights_reset", owner=common_owner(names) or "the model")
    return None


def _tensor(state: State, finding: str) -> Tensor | None:
    """The tensor that a finding of `check_identical` names."""
    section, slash, name = finding.partition("/")
    return snapshots.tensors(state, section if slash else "weights").get(name if slash else section)


def _holds(actual: State, expected: State, names: Iterable[str]) -> bool:
    for name in names:
        ours, theirs = _tensor(actual, name), _tensor(expected, name)
        if ours is None or theirs is None:
            if any(tensor is not None and tensor.any() for tensor in (ours, theirs)):
                return False
        elif not identical(ours, theirs):
            return False
    return True


def not_loaded(evidence: Evidence) -> Cause | None:
    trace, source, saved = evidence.cpu.trace, evidence.models[1].trace, _saved(evidence)
    over = [finding.tensor for finding in evidence.first()]
    names = [name for name in over if name not in _COUNTERS]
    if not names:
        if abs(trace.start.step - saved.step) == 1:
            return cause("step_off_by_one")
        now, new = (
            dict(zip(_COUNTERS, (s.step, s.position, s.loss_scale)))
            for s in (trace.start, trace.built)
        )
        is_reset = all(now[name] == new[name] for name in over)
        return cause("counters_reset", counters=" and the ".join(over)) if is_reset else None
    is_optimizer = all(name.startswith("optimizer/") for name in names)
    plain = [name.rpartition("/")[2] for name in names]
    what = common_owner(plain) or "the model"
    kinds = {finding.kind for finding in evidence.first()}
    if all(name.startswith("optimizer/step/") for name in names):
        counts = (_tensor(trace.start, name) for name in names)
        is_one = kinds == {"new"} and all(c is not None and bool((c == 1).all()) for c in counts)
        return cause("save_takes_a_step" if is_one else "step_count_lost")
    if kinds == {"not_its_master"}:
        is_old = _holds(trace.start, trace.built, (f"masters/{name}" for name in names))
        return cause("masters_not_loaded") if is_old else None
    if _holds(trace.start, trace.built, names):
        return cause("optimizer_reset") if is_optimizer else cause("weights_reset", owner=what)
    for state in (source.start, *(s.after for s in source.steps if s.after)):
        if state.step < saved.step and _holds(trace.start, state, names):
            return cause("stale_checkpoint", step=state.step)
    for state in (checkpoint.before for checkpoint in source.checkpoints):
        if state.step > saved.step and _holds(trace.start, state, names):
            return cause("later_checkpoint", step=state.step)
    pairs = [(_tensor(trace.start, name), _tensor(saved, name)) for name in names]
    whole = [(ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None]
    why = _how_changed(whole) if len(whole) == len(pairs) else None
    if is_optimizer and not why:
        return cause("optimizer_not_loaded")
    return why


def changed_by_a_save(evidence: Evidence) -> Cause | None:
    saved = next(c for c in evidence.cpu.trace.checkpoints if c.before.step == evidence.number)
    before, after = (snapshots.tensors(s, "optimizer/exp_avg") for s in (saved.before, saved.after))
    fits = [
        nearest_multiple(after[name], before[name])
        for name in before
        if name in after and before[name].any()
    ]
    beta = evidence.cpu.spec.betas[0]
    is_decayed = fits and all(abs(factor - beta) < 0.01 and left < 0.01 for factor, left in fits)
    is_new = after and not before
    return cause("save_takes_a_step") if is_decayed or is_new else None


def stale_export(evidence: Evidence) -> Cause | None:
    cpu = evidence.cpu
    start = snapshots.updated_weights(cpu.trace.start)
    names = [finding.tensor for finding in evidence.first() if finding.tensor in start]
    opened = cpu.workload.open_export(cpu.trace.export_folder)[0].state_dict() if names else {}
    is_stale = names and all(identical(opened[name], start[name]) for name in names)
    return cause("stale_export") if is_stale else None


def buffers_twice(evidence: Evidence) -> Cause | None:
    cpu, step = evidence.cpu, evidence.step
    before, after = (snapshots.tensors(state, "weights") for state in (step.before, step.after))
    names = [finding.tensor for finding in evidence.first()]
    if all(identical(before[name], after[name]) for name in names):
        return cause("buffers_never_updated")
    right = cpu.replay_step(step).buffers
    counters = [name for name in names if not right[name].is_floating_point()]
    twice = (torch.equal(after[n] - before[n], 2 * (right[n] - before[n])) for n in counters)
    return cause("buffers_updated_twice") if counters and all(twice) else None


def one_rank_scaled(evidence: Evidence) -> Cause | None:
    finding, step = evidence.findings[0], evidence.step
    before = snapshots.tensors(step.before, "weights")[finding.tensor].double()
    ours, first = (
        snapshots.tensors(step.after, "weights", rank)[finding.tensor].double() - before
        for rank in (finding.rank or 0, 0)
    )
    factor, left = nearest_multiple(ours, first)
    if left < 0.1 * abs(factor - 1):
        return cause("rank_rate", rank=finding.rank, factor=factor)
    return None
