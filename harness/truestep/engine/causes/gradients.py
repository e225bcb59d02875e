"""Why a step's loss or gradients differ."""

from __future__ import annotations

import math
import statistics
from typing import Iterator

import torch
from torch import nn

from truestep.engine.causes.evidence import Evidence, nearest_multiple, relative_error
from truestep.engine.checks.steps import clip_shown, shown_gradients
from truestep.engine.measure.floors import LEAST_FLOOR, MARGIN, norm
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.findings import Finding
from truestep.findings.causes import Cause, cause, cause_of_factor, resized
from truestep.findings.imitated import DIVISORS
from truestep.trainer import Batch


def _other_batches(cpu: CpuModel, index: int) -> Iterator[tuple[Cause, Batch]]:
    batch, spec = cpu.batch(index), cpu.spec
    inputs, grid = batch.inputs, (spec.accumulation, spec.replicas, -1)
    if "attention_mask" in inputs:
        unmasked = {**inputs, "attention_mask": torch.ones_like(inputs["attention_mask"])}
        yield cause("padding_ignored"), Batch(index, unmasked, spec)
    for axis, why in enumerate(("same_rows_in_micro_batches", "same_rows_on_replicas")):
        if grid[axis] > 1:
            first = {n: t.unflatten(0, grid).narrow(axis, 0, 1) for n, t in inputs.items()}
            rows = {n: t.expand(*grid[:2], *t.shape[2:]).flatten(0, 2) for n, t in first.items()}
            yield cause(why), Batch(index, rows, spec)
    if spec.accumulation > 1:
        other = "equal" if spec.weighting == "tokens" else "tokens"
        why = "weighed_equally" if other == "equal" else "weighed_by_tokens"
        yield cause(why), Batch(index, inputs, spec.replace(weighting=other))
        rows_at_once = spec.micro_batch * spec.accumulation
        whole = spec.replace(micro_batch=rows_at_once, accumulation=1)
        yield cause("whole_batch_at_once"), Batch(index, inputs, whole)


def other_rows(evidence: Evidence) -> Cause | None:
    """The cause if the target gave the right answer to another batch."""
    over, shown, fits = evidence.measured(), evidence.shown, {}
    for why, batch in _other_batches(evidence.cpu, evidence.step.batch) if over else ():
        outcome = evidence.replay(batch)
        loss, clip = evidence.step.loss, clip_shown(evidence.cpu, outcome)
        if loss is not None and not math.isclose(outcome.loss, loss, rel_tol=over[0].limit or 0):
            continue
        zero = torch.zeros(())
        fits[why] = statistics.median(
            relative_error(shown[f.tensor], outcome.gradients.get(f.tensor, zero) * clip)
            / (f.limit or 1)
            for f in over
        )
    # Of two that fit alike, the one that assumes less comes first.
    return next((c for c, fit in fits.items() if fit <= min(1, 1.5 * min(fits.values()))), None)


def loss_alone(evidence: Evidence) -> Cause | None:
    """The cause if only the loss is off: an error in the forward pass would reach the gradients."""
    loss = evidence.findings[0]
    if {finding.stage for finding in evidence.findings} != {"forward"} or loss.excess < 4:
        return None
    return cause("loss_alone")


def left_over(evidence: Evidence) -> Cause | None:
    """The cause if the error is a multiple of the last step's gradient."""
    cpu, over, shown = evidence.cpu, evidence.measured(), evidence.shown
    earlier = next((s for s in cpu.trace.steps if s.number == evidence.number - 1), None)
    if not over or earlier is None or earlier.number == cpu.spec.overflow_step:
        return None
    worst = max(over, key=lambda finding: shown[finding.tensor].numel())
    ours, last = shown[worst.tensor], shown_gradients(cpu, earlier)[0].get(worst.tensor)
    if last is None:
        return None
    if relative_error(ours, last) <= (worst.limit or 0):
        return cause("last_gradient_again")
    exact = evidence.exact
    excess = ours - exact.gradients[worst.tensor] * clip_shown(cpu, exact)
    share, left = nearest_multiple(excess, last)
    if left < 0.05 and not worst.factor:
        return cause("gradient_not_cleared", share=share)
    return None


def few_elements(evidence: Evidence) -> Cause | None:
    """The cause if each bad tensor is right but for a few elements, as at a kernel's edge."""
    over, shown, exact = evidence.measured(), evidence.shown, evidence.exact
    clip, places = clip_shown(evidence.cpu, exact), {}
    for finding in over if evidence.stage == "gradient" else ():
        right = exact.gradients[finding.tensor] * clip
        off = (shown[finding.tensor] - right).abs().flatten()
        bad = off > off.max() / 10
        if int(bad.sum()) > min(8, len(off) / 4) or norm(off[~bad]) > norm(off) / 100:
            return None
        places[finding.tensor] = bad
    if not places:
        return None
    counts = {int(bad.sum()) for bad in places.values()}
    if all(bad[-int(bad.sum()) :].all() for bad in places.values()):
        last = "element" if counts == {1} else f"{max(counts)} elements or fewer"
        return cause("tail_lost", last=last)
    name, bad = next(iter(places.items()))
    indices = ", ".join(str(index) for index in bad.view(shown[name].shape).nonzero().tolist())
    return cause("single_elements", tensor=name, indices=indices)


def common_factor(findings: list[Finding]) -> float | None:
    """The number by which nearly all of these tensors are off, if there is one."""
    factors = [finding.factor for finding in findings if finding.factor is not None]
    factor = statistics.median(factors or [0.0])
    alike = sum(math.isclose(f, factor, rel_tol=0.03, abs_tol=1e-6) for f in factors)
    return factor if factors and alike >= 0.75 * len(findings) else None


def scaled(evidence: Evidence) -> Cause | None:
    cpu, step, over = evidence.cpu, evidence.step, evidence.first("gradient")
    exact, factor = evidence.exact, common_factor(over)
    if factor is None or len(over) < 0.75 * len(exact.gradients):
        return None
    if abs(factor) < 1e-6:
        return cause("gradient_zero")
    spec, clip = cpu.spec, clip_shown(cpu, exact)
    size = math.hypot(*map(norm, exact.gradients.values())) * clip * factor
    if clip < 1:
        if math.isclose(factor * clip, 1, rel_tol=0.01):
            return cause("not_clipped")
        shown_size = math.hypot(*map(norm, evidence.shown.values()))
        if abs(shown_size / (spec.clip or 1) - 1) < abs(factor - 1) / 4:
            return None  # clipping is right, and spreads the error of a few tensors over the rest
        return cause("other_threshold", size=size, clip=spec.clip)
    assert step.before is not None
    assert step.after is not None
    change = step.before.loss_scale / step.after.loss_scale
    if change != 1 and math.isclose(factor, change, rel_tol=0.03):
        return cause("unscaled_by_new_scale", change=change)
    if factor < 1 and math.isclose(size, 1, rel_tol=0.002):
        return cause("clipped_unasked")
    if step.number > 1:
        return resized(factor, step.number)
    return counted(evidence, factor) or resized(factor)


def too_small_to_clip(evidence: Evidence) -> Cause | None:
    cpu = evidence.cpu
    if evidence.findings[0].kind != "never_clipped" or not cpu.shows_gradients:
        return None
    step = cpu.trace.steps[0]
    assert step.before is not None
    exact = cpu.replay_step(step).gradients
    shown, scale = shown_gradients(cpu, step)[0], step.before.loss_scale
    ours, right = (math.hypot(*map(norm, gradients.values())) for gradients in (shown, exact))
    # Dropout and underflow both move the norm.
    fits = scale > 1 and math.isclose(ours * scale, right, rel_tol=0.25)
    return cause("divided_twice_by_loss_scale", count=scale) if fits else None


def counted(evidence: Evidence, factor: float) -> Cause | None:
    """The cause if the factor is a number by which a stack should divide exactly once."""
    # Of two equal numbers, the simpler is the likelier.
    counts = {name: DIVISORS[name](evidence.cpu.spec) for name in reversed(list(DIVISORS))}
    return cause_of_factor(factor, counts, within=0.03)


def padding_row(evidence: Evidence) -> Cause | None:
    over = evidence.telling()
    if len(over) != 1 or over[0].kind != "over_limit":
        return None
    table = evidence.cpu.exact.get_submodule(over[0].tensor.rpartition(".")[0])
    if not isinstance(table, nn.Embedding) or table.padding_idx is None:
        return None
    row = evidence.shown[over[0].tensor][table.padding_idx]
    return cause("padding_row_trained", tensor=over[0].tensor) if row.any() else None


def evaluated_in_training_mode(evidence: Evidence) -> Cause | None:
    cpu = evidence.cpu
    evaluation = next(e for e in cpu.trace.evaluations if e.state.step == evidence.number)
    loss = cpu.replay(
        snapshots.tensors(evaluation.state, "weights"), cpu.batch(evaluation.batch)
    ).loss
    limit = evidence.findings[0].limit or MARGIN * LEAST_FLOOR
    fits = math.isclose(evaluation.loss, float(loss), rel_tol=limit)
    return cause("evaluated_in_training_mode") if fits else None
