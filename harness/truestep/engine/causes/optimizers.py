"""Why updates differ: other optimizers are fed the same gradients, until one makes them."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from truestep.engine.causes.algorithms import other_algorithms
from truestep.engine.causes.evidence import Evidence
from truestep.engine.causes.gradients import common_factor, counted
from truestep.engine.checks.updates import gradients_for_update
from truestep.engine.measure.exact import identical, rounded_to
from truestep.engine.measure.floors import distance, forgiven_norm, norm
from truestep.engine.oracles.optimizer import CpuOptimizer
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.findings.causes import Cause, cause, resized
from truestep.optimizers import ADAMW, LAMB
from truestep.spec import RunSpec

_GRID, _SEARCH_ROUNDS = 8, 24
_GOLDEN = (math.sqrt(5) - 1) / 2


def _only_strays(evidence: Evidence) -> bool:
    return all(finding.kind == "should_not_move" for finding in evidence.first())


def plain_facts(evidence: Evidence) -> Cause | None:
    over, trace = evidence.first(), evidence.cpu.trace
    if all(finding.tensor == "loss scale" for finding in over):
        assert evidence.step.before is not None
        assert evidence.step.after is not None
        is_stuck = evidence.step.before.loss_scale == evidence.step.after.loss_scale
        return cause("loss_scale_stuck") if is_stuck else None
    if any(finding.kind == "untied" for finding in over):
        return cause("tie_broken")
    if _only_strays(evidence):
        fed = gradients_for_update(evidence.cpu, evidence.step)
        if not any(finding.tensor in fed and fed[finding.tensor].any() for finding in over):
            return cause("unused_updated")
    before, after = (
        snapshots.updated_weights(s) for s in (evidence.step.before, evidence.step.after)
    )
    weights = [finding.tensor for finding in over if finding.tensor in after]
    still = [name for name in weights if identical(before[name], after[name])]
    if still and len(still) == len(over) < len(evidence.cpu.trainable) / 2:
        return cause("not_in_optimizer", tensor=still[0])
    precision = trace.spec.precision
    new = [after[name] for name in weights if after[name].element_size() > 2]
    if precision != "fp32" and new and rounded_to([(own, own) for own in new]) == precision:
        return cause("masters_rounded", narrow=precision)
    moments = snapshots.tensors(trace.start, "optimizer")
    is_fresh = trace.start.name == "loaded" and not trace.resumed_from
    if is_fresh and any(tensor.numel() > 1 and tensor.any() for tensor in moments.values()):
        return cause("optimizer_came_along")
    return None


@dataclass(frozen=True)
class _Guess:
    spec: RunSpec
    ahead: int = 0
    """How many steps on zero gradients come before the first."""
    schedule_ahead: int = 0
    forgets_state: bool = False
    forgets_schedule: bool = False
    """Whether the schedule starts anew at the resume, as the state does with `forgets_state`."""
    ignores_curve: bool = False
    """Whether the guess leaves out the schedule that a stack declares in its numerics."""
    swaps_eps: bool = False
    algorithm: type[CpuOptimizer] = CpuOptimizer
    counts_overflow: bool = False
    clips_scaled: bool = False


class _Bench:
    """A few small tensors of each kind, on which a guess is tried over the whole run."""

    def __init__(self, evidence: Evidence) -> None:
        self.cpu = cpu = evidence.cpu
        self.steps = [s for s in snapshots.history(cpu.trace) if s.number != cpu.spec.overflow_step]
        if not self.steps or not all(step.before and step.after for step in self.steps):
            raise Unsupported("not every step was observed")
        gradients = [dict(gradients_for_update(cpu, step)) for step in self.steps]
        self.norms = [math.hypot(*map(norm, found.values())) for found in gradients]
        bad = {finding.tensor.rpartition("/")[2] for finding in evidence.findings}
        # Adam makes a full step of a gradient that is all rounding noise, and no guess fits that.
        live = [name for name, g in gradients[0].items() if norm(g) > 1e-5 * self.norms[0]]
        live.sort(
            key=lambda n: (n not in bad, gradients[0][n].numel() < 16, gradients[0][n].numel())
        )
        self.names = [
            name
            for is_matrix in (False, True)
            for name in [n for n in live if (cpu.parameters[n].ndim > 1) == is_matrix][:2]
        ]
        if not self.names:
            raise Unsupported("no gradient is above its noise")
        self.rows: list[dict[str, tuple[Tensor, Tensor | None, Tensor]]] = []
        for step, found in zip(self.steps, gradients):
            before, after = (snapshots.updated_weights(s) for s in (step.before, step.after))
            self.rows.append({n: (before[n], found.get(n), after[n]) for n in self.names})

    def misfit(self, guess: _Guess) -> float:
        """The mean relative error of the updates."""
        cpu, numerics = self.cpu, self.cpu.numerics
        swapped = numerics.eps_before_correction != guess.swaps_eps
        curve = None if guess.ignores_curve else numerics.rate_factors
        numerics = dataclasses.replace(numerics, eps_before_correction=swapped, rate_factors=curve)
        right, kind = cpu.optimizer(False), guess.algorithm
        if type(right) is not CpuOptimizer:  # every guess keeps the known fault that it imitates
            kind = type(kind.__name__, (type(right), kind), {})
        optimizer = kind(guess.spec, numerics, right.momentum_masks, False)
        for name, (weight, _, _) in self.rows[0].items() if guess.ahead else ():
            optimizer.update(name, weight * 0, weight * 0, 1.0)
        optimizer.updates, errors = guess.schedule_ahead, []
        for step, size, row in zip(self.steps, self.norms, self.rows):
            if step.number == cpu.trace.start.step + 1:
                updates = 0 if guess.forgets_schedule else optimizer.updates
                optimizer = optimizer.anew() if guess.forgets_state else optimizer
                optimizer.updates = updates
            optimizer.updates += guess.counts_overflow and step.number - 1 == cpu.spec.overflow_step
            is_clipped = cpu.shows_gradients and numerics.gradients_clipped
            scale = step.before.loss_scale if guess.clips_scaled and step.before else 1.0
            clip = 1.0 if is_clipped else optimizer.clip_factor_for(size * scale)
            for name, (old, gradient, new) in row.items():
                off = optimizer.update(name, old, gradient, clip) - new
                stored = new.abs() * torch.finfo(new.dtype).eps  # what rounding alone may do
                errors.append(forgiven_norm(off, stored) / (distance(new, old) or 1.0))
            optimizer.finish_step()
        return sum(errors) / len(errors)


def _plain_guesses(evidence: Evidence) -> Iterator[tuple[Cause, _Guess]]:
    spec, trace = evidence.cpu.spec, evidence.cpu.trace
    changes: dict[Cause, Any] = {
        cause("not_clipped"): {"clip": None},
        cause("clipped_unasked"): {"clip": 1.0},
        cause("no_weight_decay"): {"weight_decay": 0.0},
        cause("one_group"): {"groups": False},
        cause("warmup_too_long"): {"warmup_steps": spec.warmup_steps + 1},
        cause("warmup_too_short"): {"warmup_steps": max(0, spec.warmup_steps - 1)},
        cause("rate_stays_at_start"): {
            "schedule": "constant",
            "lr": spec.rate * spec.rate_factor(0),
        },
    }
    constant = spec.replace(schedule="constant")
    yield cause("schedule_ignored"), _Guess(constant, ignores_curve=True)
    yield from ((why, _Guess(spec.replace(**change))) for why, change in changes.items())
    yield cause("schedule_ahead"), _Guess(spec, schedule_ahead=1)
    for schedule_ahead in (0, 1):
        yield cause("adam_ahead"), _Guess(spec, 1, schedule_ahead)
    yield cause("eps_on_other_side"), _Guess(spec, swaps_eps=True)
    yield cause("schedule_counts_overflow"), _Guess(spec, counts_overflow=True)
    yield cause("clipped_while_scaled"), _Guess(spec, clips_scaled=True)
    if spec.algorithm == LAMB:
        adamw = spec.replace(optimizer=ADAMW.name, lr=spec.rate)
        yield cause("no_trust_ratio"), _Guess(adamw)
    yield from ((why, _Guess(spec, algorithm=other)) for why, other in other_algorithms(spec))
    if trace.resumed_from:
        yield cause("schedule_reset"), _Guess(spec, forgets_schedule=True)
        yield cause("state_reset"), _Guess(spec, forgets_state=True)
        both = _Guess(spec, forgets_schedule=True, forgets_state=True)
        yield cause("state_and_schedule_reset"), both


def _dials(spec: RunSpec) -> Iterator[tuple[str, float, float, float, Callable[[float], RunSpec]]]:
    """For each hyperparameter: a cause's id, its value, the range to search, and another spec."""
    (first, second), uses = spec.betas, spec.algorithm.uses
    yield "other_rate", spec.rate, spec.rate / 100, spec.rate * 100, lambda x: spec.replace(lr=x)
    if "weight_decay" in uses:
        yield (
            "other_weight_decay",
            spec.weight_decay,
            1e-4,
            10,
            lambda x: spec.replace(weight_decay=x),
        )
    if "momentum" in uses:
        yield "other_momentum", spec.momentum, 0.1, 0.999, lambda x: spec.replace(momentum=x)
    if "betas" in uses:
        yield "other_beta1", first, 0.1, 0.999, lambda x: spec.replace(betas=(x, second))
        yield "other_beta2", second, 0.5, 0.99999, lambda x: spec.replace(betas=(first, x))
    if "eps" in uses:
        yield "other_eps", spec.eps, 1e-12, 1e-2, lambda x: spec.replace(eps=x)
    if spec.clip is not None:
        low, high = spec.clip / 100, spec.clip * 10
        yield "other_clip", spec.clip, low, high, lambda x: spec.replace(clip=x)


def _best(misfit: Callable[[float], float], low: float, high: float) -> float:
    """The best of a coarse grid, then a golden-section search beside it."""
    low, high = math.log(low), math.log(high)
    cell = (high - low) / _GRID
    start = min((low + n * cell for n in range(_GRID + 1)), key=lambda x: misfit(math.exp(x)))
    low, high = max(low, start - cell), min(high, start + cell)
    inner = low + _GOLDEN * (high - low)
    at_inner = misfit(math.exp(inner))
    for _ in range(_SEARCH_ROUNDS):
        probe = high - _GOLDEN * (high - low)
        if (at_probe := misfit(math.exp(probe))) < at_inner:
            high, inner, at_inner = inner, probe, at_probe
        else:
            low, high = high, probe
    return math.exp(inner)


def told_apart(found: float, right: float) -> str:
    """`found` as text, with as many digits as it takes to differ from `right`."""
    digits = next((n for n in range(3, 9) if f"{found:.{n}g}" != f"{right:.{n}g}"), 9)
    return f"{found:.{digits}g}"


def other_settings(evidence: Evidence) -> Cause | None:
    if evidence.stage not in ("update", "optimizer") or evidence.step.after is None:
        return None
    spec, bench = evidence.cpu.spec, _Bench(evidence)
    stated = bench.misfit(_Guess(spec))
    fits = [(bench.misfit(guess), why) for why, guess in _plain_guesses(evidence)]
    # A guess must explain nearly all of the error, and a free number more than a plain guess.
    if (least := min(fit for fit, _ in fits)) < stated / 30:
        return next(why for fit, why in fits if fit <= 1.5 * least)
    for name, value, low, high, changed in _dials(spec):
        found = _best(lambda x: bench.misfit(_Guess(changed(x))), low, high)  # noqa: B023
        why = cause(name, found=told_apart(found, value), right=value)
        fits.append((2 * bench.misfit(_Guess(changed(found))), why))
    least, why = min(fits, key=lambda fit: fit[0])
    if least >= stated / 10:
        return None
    # If every step is clipped, Adam makes the same update from a higher threshold or a lower eps.
    good = {other.id: other for fit, other in fits if fit <= max(1.5 * least, stated / 30)}
    if why.id in ("other_clip", "other_eps") and {"other_clip", "other_eps"} <= set(good):
        return Cause("other_clip", f"{good['other_clip'].text}; or else {good['other_eps'].text}")
    return why


def before_the_schedule(evidence: Evidence) -> Cause | None:
    curve = evidence.cpu.numerics.rate_factors
    if evidence.number == 1 and curve and curve[0] == 0 and _only_strays(evidence):
        return cause("zero_rate_misses_group")
    return None


def _factor(evidence: Evidence) -> float | None:
    over = evidence.first("update")
    return common_factor(over) if len(over) >= 0.75 * len(evidence.cpu.trainable) else None


def undivided(evidence: Evidence) -> Cause | None:
    """The cause if updates are off by a count. Only SGD passes a gradient's size on to them."""
    factor = _factor(evidence)
    is_sgd = evidence.cpu.spec.algorithm.is_plain_sgd and evidence.cpu.spec.schedule == "constant"
    return counted(evidence, factor) if factor and is_sgd else None


def scaled(evidence: Evidence) -> Cause | None:
    if (factor := _factor(evidence)) is None:
        return None
    if abs(factor) < 1e-6:
        return cause("nothing_moves")
    return resized(factor, evidence.number)
