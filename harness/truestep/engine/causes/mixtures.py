"""A gradient that is made of the right parts, put together wrongly."""

from __future__ import annotations

import contextlib
import itertools
from typing import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.engine.causes.evidence import Evidence, nearest_multiple
from truestep.engine.checks.steps import clip_shown
from truestep.engine.measure.floors import distance, nearest_mix, norm
from truestep.engine.readers import snapshots
from truestep.findings.causes import Cause, cause

_MOST_MICRO_BATCHES = 32
_PIECE = 1024
_CLEARLY = 4
"""A hypothesis must leave at most one part in so many of the error that it is to explain."""


def _cells(evidence: Evidence) -> list[tuple[int, int]]:
    """Each replica and turn of the step; none if there are too many to replay one by one."""
    spec = evidence.cpu.spec
    cells = list(itertools.product(range(spec.replicas), range(spec.accumulation)))
    return cells if len(cells) <= _MOST_MICRO_BATCHES else []


def _each_alone(evidence: Evidence) -> Iterator[Mapping[str, Tensor]]:
    spec = evidence.cpu.spec
    for cell in _cells(evidence):
        turns, replicas = range(spec.accumulation), range(spec.replicas)
        shares = [[float((replica, turn) == cell) for turn in turns] for replica in replicas]
        yield evidence.replay(shares=shares).gradients


def _fit(target: Tensor, columns: Sequence[Tensor]) -> tuple[Tensor, float]:
    """The nearest mix of the columns, and the relative error that it leaves."""
    mix, off = nearest_mix(target, torch.stack(list(columns), dim=1))
    return mix, off / (norm(target) or 1.0)


def micro_batches_mixed(evidence: Evidence) -> Cause | None:
    """Fit the largest bad gradient as a mix of the micro-batches' own, and see which are absent."""
    turns, replicas = evidence.cpu.spec.accumulation, evidence.cpu.spec.replicas
    over, cells = [f for f in evidence.measured() if f.factor is None], _cells(evidence)
    if not over or len(cells) < 2:
        return None
    worst = max(over, key=lambda finding: evidence.shown[finding.tensor].numel())
    target = evidence.shown[worst.tensor].flatten()
    zero = torch.zeros(len(target), dtype=torch.float64)
    mix, left = _fit(target, [g.get(worst.tensor, zero).flatten() for g in _each_alone(evidence)])
    if len(target) < 4 * len(cells) or left > (worst.limit or 0):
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


def _ends(gradient: Tensor) -> tuple[Tensor, ...]:
    """Pieces from a gradient's ends. A shard's edge may cross it, and each side has its own mix."""
    flat, half = gradient.flatten(), gradient.numel() // 2
    sizes = (min(len(flat), _PIECE), min(half, _PIECE // 8))
    return tuple(piece.clone() for n in sizes for piece in (flat[:n], flat[len(flat) - n :]))


def tensors_mixed(evidence: Evidence) -> Cause | None:
    """The cause if a bad gradient is a mix of its micro-batches' only with another tensor's too."""
    shown, cells = evidence.shown, _cells(evidence)
    over = [finding for finding in evidence.measured() if finding.factor is None]
    over.sort(key=lambda finding: -shown[finding.tensor].numel())
    sizes = {name: gradient.numel() for name, gradient in evidence.exact.gradients.items()}
    # Along a residual stream, one bias's gradient is part of another's in a sound model too.
    matrices = {name for name, p in evidence.cpu.parameters.items() if p.ndim > 1}
    able = matrices | {finding.tensor for finding in over}
    alike = {f.tensor: [n for n in able if sizes.get(n) == shown[f.tensor].numel()] for f in over}
    names = {name for group in alike.values() if len(group) > 1 for name in group}
    if evidence.stage != "gradient" or not (names and cells):
        return None
    parts = [{n: _ends(g[n]) for n in names & g.keys()} for g in _each_alone(evidence)]

    def columns(name: str, end: int) -> list[Tensor]:
        return [part[name][end] for part in parts if name in part]

    for finding in (finding for finding in over[:8] if finding.tensor in names):
        name, limit = finding.tensor, finding.limit or 0
        for end, target in enumerate(_ends(shown[name])):
            own = columns(name, end)
            # With few elements, some mix always fits.
            if int(target.count_nonzero()) < 2 * len(cells) + 4:
                continue
            if (unexplained := _fit(target, own)[1]) <= _CLEARLY * limit:
                continue
            others = (other for other in alike[name] if other != name)
            left, other = min((_fit(target, own + columns(n, end))[1], n) for n in others)
            if left <= min(limit, unexplained / _CLEARLY**2):
                return cause("tensors_mixed", tensor=name, other=other)
    return None


@contextlib.contextmanager
def _untied(model: nn.Module, aliases: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for alias in aliases:
            module, _, attribute = alias.rpartition(".")
            owner = model.get_submodule(module)
            tied = getattr(owner, attribute)
            stack.callback(setattr, owner, attribute, tied)
            setattr(owner, attribute, nn.Parameter(tied.detach()))
        yield


def tie_broken(evidence: Evidence) -> Cause | None:
    """The cause if a tied tensor's gradient is that of all its uses but one, or of one alone."""
    cpu, step = evidence.cpu, evidence.step
    names = {finding.tensor for finding in evidence.telling()}
    tied = {alias: first for alias, first in cpu.aliases.items() if first in names}
    over = [finding for finding in evidence.measured() if finding.tensor in tied.values()]
    if not over or not names <= {*tied, *tied.values()} or cpu.spec.dropout:
        return None
    weights = dict(snapshots.tensors(step.before, "weights"))
    weights.update({alias: weights[first] for alias, first in tied.items()})
    with _untied(cpu.exact, list(tied)):
        masks = cpu.weight_masks(step.number)
        apart = cpu.replay(weights, cpu.batch(step.batch), masks=masks).gradients
    name, limit = over[0].tensor, over[0].limit or 0
    uses = [use for use in (name, *tied) if tied.get(use, use) == name and use in apart]
    shown, clip = evidence.shown[name], clip_shown(cpu, evidence.exact)
    whole = evidence.exact.gradients[name] * clip
    allowed = min(limit * norm(whole), distance(shown, whole) / _CLEARLY)
    for count in sorted({1, len(uses) - 1}) if len(uses) > 1 else ():
        for kept in itertools.combinations(uses, count):
            part = torch.stack([apart[use] for use in kept]).sum(0)
            # A smaller gradient is clipped by another factor.
            factor = nearest_multiple(shown, part)[0] if clip < 1 else 1.0
            if factor > 0 and distance(shown, part * factor) <= allowed:
                lost = " and ".join(use for use in uses if use not in kept)
                return cause("tie_loses_a_use", tensor=name, use=lost)
    return None
