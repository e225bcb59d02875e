"""Why a step's loss or gradients differ."""

from __future__ import annotations

import collections
import math
import statistics
from typing import Iterator, Mapping

import torch
from torch import Tensor, nn

from truestep.diagnosis.evidence import Evidence, common_owner, nearest_multiple, relative_error
from truestep.findings import Finding
from truestep.findings.causes import Cause, cause
from truestep.reference import states
from truestep.reference.floors import LEAST_FLOOR, MARGIN, norm
from truestep.reference.model import CpuModel
from truestep.reference.replay import clip_shown, shown_gradients
from truestep.trainer import Batch

_MOST_MICRO_BATCHES = 32
_CLEAR_EXCESS = 30


def _shown(evidence: Evidence) -> Mapping[str, Tensor]:
    return shown_gradients(evidence.cpu, evidence.step)[0]


def _measured(evidence: Evidence) -> list[Finding]:
    return [finding for finding in evidence.first("gradient") if finding.limit]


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
    """The right answer to another batch."""
    over, shown, fits = _measured(evidence), _shown(evidence), {}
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
    """An error in the forward pass would reach the gradients."""
    loss = evidence.findings[0]
    if {finding.stage for finding in evidence.findings} != {"forward"} or loss.excess < 4:
        return None
    return cause("loss_alone")


def left_over(evidence: Evidence) -> Cause | None:
    """The error is a multiple of the last step's gradient."""
    cpu, over, shown = evidence.cpu, _measured(evidence), _shown(evidence)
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
    """A kernel's edge: each bad tensor is right but for a few elements."""
    over, shown, exact = _measured(evidence), _shown(evidence), evidence.exact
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
        shown_size = math.hypot(*map(norm, _shown(evidence).values()))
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
    exact = cpu.replay(states.tensors(step.before, "weights"), cpu.batch(step.batch)).gradients
    shown, scale = shown_gradients(cpu, step)[0], step.before.loss_scale
    ours, right = (math.hypot(*map(norm, gradients.values())) for gradients in (shown, exact))
    # Dropout and underflow both move the norm.
    fits = scale > 1 and math.isclose(ours * scale, right, rel_tol=0.25)
    return cause("divided_twice_by_loss_scale", count=scale) if fits else None


def resized(factor: float, step: int | None = None) -> Cause:
    when = f" at step {step}" if step else ""
    return cause("too_large" if abs(factor) > 1 else "too_small", factor=factor, when=when)


def counted(evidence: Evidence, factor: float) -> Cause | None:
    """The factor is a number by which a stack should divide exactly once."""
    spec = evidence.cpu.spec
    meanings = {
        spec.first_loss_scale: ("not_divided_by_loss_scale", "divided_twice_by_loss_scale"),
        spec.accumulation * spec.replicas: (
            "not_divided_by_all_micro_batches",
            "divided_twice_by_all_micro_batches",
        ),
        spec.replicas: ("not_divided_by_replicas", "divided_twice_by_replicas"),
        spec.accumulation: ("not_divided_by_micro_batches", "divided_twice_by_micro_batches"),
    }
    for value, (missing, twice) in meanings.items():
        if value != 1 and math.isclose(factor, value, rel_tol=0.03):
            return cause(missing, count=value)
        if value != 1 and math.isclose(factor, 1 / value, rel_tol=0.03):
            return cause(twice, count=value)
    return None


def micro_batches_mixed(evidence: Evidence) -> Cause | None:
    """Fit the largest bad gradient as a mix of the micro-batches' own, and see which are absent."""
    turns, replicas = evidence.cpu.spec.accumulation, evidence.cpu.spec.replicas
    over, shown = [f for f in _measured(evidence) if f.factor is None], _shown(evidence)
    if not over or not 1 < turns * replicas <= _MOST_MICRO_BATCHES:
        return None
    worst = max(over, key=lambda finding: shown[finding.tensor].numel())
    target = shown[worst.tensor].double().flatten()
    cells = [(replica, turn) for replica in range(replicas) for turn in range(turns)]
    columns = []
    for cell in cells:
        shares = [[float((r, t) == cell) for t in range(turns)] for r in range(replicas)]
        alone = evidence.replay(shares=shares).gradients
        columns.append(alone.get(worst.tensor, torch.zeros_like(target)).flatten())
    matrix = torch.stack(columns, dim=1)
    mix = torch.linalg.pinv(matrix) @ target
    if len(target) < 4 * len(cells) or relative_error(matrix @ mix, target) > (worst.limit or 0):
        return None
    used = [cell for cell, share in zip(cells, mix.abs()) if share > 0.05 * mix.abs().max()]
    used_turns, used_replicas = {turn for _, turn in used}, {replica for replica, _ in used}
    if turns > 1 and used_turns == {turns - 1}:
        return cause("accumulation_lost")
    if len(used_turns) < turns:
        lost = ", ".join(str(turn + 1) for turn in range(turns) if turn not in used_turns)
        return cause("micro_batch_left_out", lost=lost, count=turns)
    if len(used_replicas) < replicas:
        return cause("not_reduced")
    return cause("micro_batch_weights")


def _telling(evidence: Evidence) -> list[Finding]:
    """Without those that are off only because a bad tensor changed the clipping factor."""
    over = evidence.first("gradient")
    if clip_shown(evidence.cpu, evidence.exact) == 1:
        return over
    counts = collections.Counter(round(f.factor, 3) for f in over if f.factor)
    shared = counts.most_common(1)[0][0] if counts else math.nan
    return [f for f in over if not (f.factor and abs(f.factor - shared) < 2e-3)]


def tie_broken(evidence: Evidence) -> Cause | None:
    aliases, names = evidence.cpu.aliases, {finding.tensor for finding in _telling(evidence)}
    tied = sorted(names & {*aliases, *aliases.values()})
    if not tied or names != set(tied):
        return None
    return cause("tie_loses_a_use", tensor=tied[0])


def padding_row(evidence: Evidence) -> Cause | None:
    over = _telling(evidence)
    if len(over) != 1 or over[0].kind != "over_limit":
        return None
    table = evidence.cpu.exact.get_submodule(over[0].tensor.rpartition(".")[0])
    if not isinstance(table, nn.Embedding) or table.padding_idx is None:
        return None
    row = _shown(evidence)[over[0].tensor][table.padding_idx]
    return cause("padding_row_trained", tensor=over[0].tensor) if row.any() else None


def some_layers(evidence: Evidence) -> Cause | None:
    """The loss is right, and so is the backward pass as far as some layer."""
    over = _telling(evidence)
    if evidence.stage != "gradient" or not over:
        return None
    shown = _shown(evidence)
    lost = [f.tensor for f in over if f.tensor not in shown or not shown[f.tensor].any()]
    if lost:
        return cause("gradient_lost", owner=owner) if (owner := common_owner(lost)) else None
    # Near their limits, which tensors are over is chance, and says nothing of the place.
    if statistics.median(finding.excess for finding in over) < _CLEAR_EXCESS:
        return None
    bad, order = {finding.tensor for finding in over}, _in_order_of_use(evidence)
    used = [name for name in order if norm(shown.get(name, torch.zeros(()))) > 0]
    if not bad <= set(used):  # a module that is never called has no place in the order
        return None
    last = max(used.index(name) for name in bad)
    if len(bad) >= 0.75 * (last + 1) > 2 and last < len(used) - 1:
        layer = used[last].rpartition(".")[0]
        return cause("backward_after_layer", layer=layer)
    return cause("one_module", owner=owner) if (owner := common_owner(bad)) else None


def _in_order_of_use(evidence: Evidence) -> list[str]:
    cpu, calls = evidence.cpu, []
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
        for name, module in cpu.exact.named_modules()
    ]
    try:
        evidence.replay()
    finally:
        for hook in hooks:
            hook.remove()
    owners = {name: name.rpartition(".")[0] for name in cpu.trainable}
    return sorted((n for n in owners if owners[n] in calls), key=lambda n: calls.index(owners[n]))


def evaluated_in_training_mode(evidence: Evidence) -> Cause | None:
    cpu = evidence.cpu
    evaluation = next(e for e in cpu.trace.evaluations if e.state.step == evidence.number)
    loss = cpu.replay(states.tensors(evaluation.state, "weights"), cpu.batch(evaluation.batch)).loss
    limit = evidence.findings[0].limit or MARGIN * LEAST_FLOOR
    fits = math.isclose(evaluation.loss, float(loss), rel_tol=limit)
    return cause("evaluated_in_training_mode") if fits else None
