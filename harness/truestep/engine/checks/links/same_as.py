"""The link `same-as`: two commands that should train alike, step by step."""

from __future__ import annotations

import math
from typing import Mapping

import torch
from torch import Tensor

from truestep.engine.checks.links.pairs import (
    Side,
    compare_gradients,
    other_settings,
    rounding_between,
)
from truestep.engine.checks.links.record import Script, some
from truestep.engine.measure.floors import Gauge, distance, spacing, tally
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause_of_factor, resized
from truestep.findings.phrases import count
from truestep.protocol.watched import LinkVerdict

_AGREEMENT = 2.0**-9
"""Elements whose gradients have always agreed this well must move alike, under any rule."""
_WITH_ITS_NEIGHBOURS = 2.0**-5
"""How far moves may differ if a rule uses the neighbours' gradients too, as Muon does in bf16."""
_DRIFT_MARGIN = 4


def judge_same_as(first: Script, second: Script) -> LinkVerdict:
    first.require("same-as")
    runs = [
        [Side(own, n) for n in range(own.steps) if not own.at(n)[0].step.is_skipped]
        for own in (first, second)
    ]
    if not all(runs):
        raise Unsupported(f"the {'second' if runs[0] else 'first'} command applied no update")
    verdict, judge, steps = Verdict(), _SameAsJudge(), 0
    asked = min(len(runs[0]), first.asked_updates)
    gaps: tuple[str, ...] = ()
    for one, other in zip(*runs):
        try:
            own = judge.follow(one, other)
        except Unsupported as reason:
            if not steps:
                raise
            gaps = (f"step {one.step.number} and later ones, since {reason}",)
            break
        first.absorb(verdict, own)
        steps += 1
        if own.findings:
            break
    if not (gaps or verdict.findings) and steps < asked:
        gaps = (f"{count(asked - steps, 'step')}, since the second command took fewer",)
    summary = f"gradients and updates of {count(steps, 'step')} compared"
    return LinkVerdict(verdict, judge.warnings, summary, gaps=gaps)


class _SameAsJudge:
    def __init__(self) -> None:
        self._start: dict[str, Tensor] = {}
        self._agreeing: dict[str, Tensor] = {}
        self._split_alike = True
        self.warnings = Verdict()

    def follow(self, one: Side, other: Side) -> Verdict:
        weights, theirs = one.before, other.before
        names = [n for n, own in weights.items() if n in theirs and own.shape == theirs[n].shape]
        if not names:
            raise Unsupported("the two commands train weights of other names or shapes")
        new = {name: weights[name] for name in names if name not in self._start}
        rest = {} if self._start else one.opening()
        _require_same_start({**rest, **new}, {**other.opening(), **theirs})
        self._start.update(new)
        self._compare_counters(one, other)
        apart, moved = (
            math.sqrt(sum(distance(weights[name], own[name]) ** 2 for name in names))
            for own in (theirs, self._start)
        )
        verdict = compare_gradients(one, other, names, _DRIFT_MARGIN * apart / (moved or math.inf))
        if verdict.findings:
            _require_same_data(one, other)
            verdict.findings = [_explained(finding, one, other) for finding in verdict.findings]
            return verdict
        for mine, others, kind in ((one, other, "missing"), (other, one, "extra")):
            for name, gradient in mine.gradients.items():
                if name not in others.holders and gradient.any():
                    verdict.findings.append(Finding.of(kind, ("gradient", one.step.number, name)))
        verdict.findings += other_settings(one, other, "update")
        if not verdict.findings:
            tally(verdict, [self._update(one, other, name) for name in names])
        return verdict

    def _compare_counters(self, one: Side, other: Side) -> None:
        """Buffers such as BatchNorm's count of batches, while both runs make as many passes."""
        theirs = other.opening()
        for name, right in one.opening().items() if self._split_alike else ():
            found, where = theirs.get(name, right), ("buffer", one.step.number - 1, name)
            if (
                found.numel() == right.numel() == 1
                and not right.is_floating_point()
                and found != right
            ):
                finding = Finding.of("other_count", where, found=found.item(), right=right.item())
                one.script.add(self.warnings, finding)
        self._split_alike &= len(one.view.passes) == len(other.view.passes)

    def _update(self, one: Side, other: Side, name: str) -> Gauge:
        (old, new, right), (their_old, their_new, found) = (
            (side.before[name], side.after[name], side.gradients.get(name)) for side in (one, other)
        )
        agrees = self._agreeing.setdefault(name, torch.ones_like(old, dtype=torch.bool))
        if right is not None and found is not None:
            agrees &= (found.double() - right.double()).abs() <= _AGREEMENT * right.abs()
        slack = spacing(new, new.dtype) + spacing(their_new, their_new.dtype)
        moves = (their_new.double() - their_old.double(), new.double() - old.double())
        where = ("update", one.step.number, name)
        gauge = Gauge.measure(*where, moves[0][agrees], moves[1][agrees], slack=slack[agrees])
        share = _AGREEMENT if one.step.rule and other.step.rule else _WITH_ITS_NEIGHBOURS
        # Momentum may cancel in a few elements, and a tensor's typical move does not.
        typical = float(moves[1].abs().max()) * math.sqrt(int(agrees.sum()))
        gauge.widen(share * max(gauge.size, typical))
        return gauge


def _require_same_start(weights: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
    shared = (name for name in weights if name in theirs)
    if differing := [
        name for name in shared if rounding_between(weights[name], theirs[name]) is None
    ]:
        raise Unsupported(
            f"the two commands start from other weights, in {some(differing)}; give both one seed"
        )


def _require_same_data(one: Side, other: Side) -> None:
    if one.rows != other.rows:
        raise Unsupported(
            f"the two commands see other rows at step {one.step.number}; give both the same "
            "order of data, and the same number of rows to a step"
        )
    if one.draws != other.draws:
        raise Unsupported(
            "the two commands draw other random numbers, as dropout does on another split; "
            "switch it off in both"
        )


def _explained(finding: Finding, one: Side, other: Side) -> Finding:
    if finding.factor is None:
        return finding
    for side, factor in ((other, finding.factor), (one, 1 / (finding.factor or math.inf))):
        passes, ranks = len(side.view.passes), len(side.views)
        counts = {"micro_batches": passes, "replicas": ranks, "all_micro_batches": passes * ranks}
        if why := cause_of_factor(factor, counts):
            return finding.because(why)
    return finding.because(resized(finding.factor))
