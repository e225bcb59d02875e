"""The link `replicas`: ranks that average their gradients must hold the same weights."""

from __future__ import annotations

from typing import Collection, Iterator, Mapping

import torch

from truestep.engine.checks.links.record import Script, epsilon, gaps_by_reason, some
from truestep.engine.measure.floors import distance, forgiven_norm, norm, spacing
from truestep.engine.views import Owned, RankRecord, StepView
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.phrases import count
from truestep.protocol.watched import LinkVerdict

_ROUNDINGS = 4
"""Roundings by which ranks may differ: a clipping norm summed in another order moves last bits."""
_REORDERING = 16
_UNKNOWN = "which ranks should hold the same weights is not known"


def judge_replicas(
    script: Script, groups: Mapping[tuple[int, ...], Collection[str]]
) -> LinkVerdict:
    if script.size == 1:
        return LinkVerdict(unjudged="there is one process", applies=False)
    script.require("replicas")
    if script.averages_weights:
        summary = "the ranks hold the same weights once the script averages them"
        return LinkVerdict(Verdict(judged=1), summary=summary)
    if any(view.step.is_inside_no_sync for view in script.views()):
        raise Unsupported("the ranks step inside no_sync, so they may be meant to differ")
    shared = {ranks: set(names) for ranks, names in groups.items()}
    known: dict[int, set[str]] = {number: set() for number in script.ranks}
    for view in script.views():
        for name, held in view.step.held.items():
            if held.ranks:
                shared.setdefault(held.ranks, set()).add(name)
                known[view.rank].add(name)
    if not (pairs := _pairs(script, shared)):
        if len(script.one_of_each_stage()) == script.size:
            return LinkVerdict(unjudged="each rank holds its own stages", applies=False)
        raise Unsupported(_UNKNOWN)
    verdict, warnings, compared = Verdict(), Verdict(), set()
    for (first, second), names in pairs.items():
        one, other = script.ranks[first], script.ranks[second]
        for step, mine, theirs in _moments(one, other):
            for name in sorted(names):
                if (error := _difference(mine, theirs, name)) is not None:
                    compared.add(name)
                    verdict.judged += 1
                    if error:
                        where = ("replica", step, script.shown(name))
                        finding = Finding.of("unlike_rank_0", where, error=error)
                        script.add(verdict, finding, rank=second)
        trained = {name for view in one.views for name in _trained(view)}
        # Ranks that split a model's layers do share their rows.
        if second in one.team:
            verdict.judged += 1
        elif trained <= names and script.lane(first, [second]):
            _judge_rows(script, verdict, warnings, one, other, trained <= known[first])
    what = f"{count(len(compared), 'tensor')}" if compared else "each holds its own shard; the rows"
    sharing = {n: [ranks for ranks in shared if n in ranks] for n in script.ranks}
    unknown = [
        script.shown(name)
        for view in script.views()
        for name in _trained(view)
        if not any(name in shared[ranks] for ranks in sharing[view.rank])
    ]
    gaps = gaps_by_reason({_UNKNOWN: unknown} if unknown else {})
    if silent := sorted(set(range(script.size)) - script.ranks.keys()):
        gaps += (f"rank {some(list(map(str, silent)))}, since no step is on record there",)
    return LinkVerdict(verdict, warnings, f"{what} compared on {script.size} ranks", gaps=gaps)


def _trained(view: StepView) -> list[str]:
    return [name for name, held in view.step.held.items() if held.squares and held.has_turn]


def _pairs(
    script: Script, shared: Mapping[tuple[int, ...], set[str]]
) -> dict[tuple[int, int], set[str]]:
    """The weights to compare: with a group's first rank, and its first with the same elements."""
    pairs: dict[tuple[int, int], set[str]] = {}
    for ranks, names in shared.items():
        there = [script.ranks[rank] for rank in ranks if rank in script.ranks]
        for name in names:
            firsts: dict[bytes, int] = {}
            for rank in there:
                masks = (view.owned[name] for view in rank.views if name in view.owned)
                elements = next((mask.numpy().tobytes() for mask in masks), b"")
                for first in {there[0].number, firsts.setdefault(elements, rank.number)}:
                    if first != rank.number:
                        pairs.setdefault((first, rank.number), set()).add(name)
    return dict(sorted(pairs.items()))


def _moments(one: RankRecord, other: RankRecord) -> Iterator[tuple[int, Owned, Owned]]:
    for mine, theirs in zip(one.views, other.views):
        number = mine.step.number
        yield number - 1, (mine.before, mine.owned), (theirs.before, theirs.owned)
        yield number, (mine.after, mine.owned), (theirs.after, theirs.owned)
        if number in one.openings and number in other.openings:
            yield number, one.between_steps(number), other.between_steps(number)


def _difference(mine: Owned, theirs: Owned, name: str) -> float | None:
    """The relative difference of a weight on two ranks. None if they hold no element in common."""
    one, other = mine[0].get(name), theirs[0].get(name)
    if one is None or other is None or one.shape != other.shape:
        return None
    both = torch.isfinite(one)
    for _, owned in (mine, theirs):
        both &= owned.get(name, both)
    if not both.any():
        return None
    one, other = one[both], other[both]
    slack = _ROUNDINGS * spacing(one.abs().max().expand_as(one), torch.float32)
    off = one.double() - other.double()
    return norm(off) / (norm(one) or norm(other)) if forgiven_norm(off, slack) != 0 else 0.0


def _judge_rows(
    script: Script,
    verdict: Verdict,
    warnings: Verdict,
    one: RankRecord,
    other: RankRecord,
    is_known: bool,
) -> None:
    """Report two ranks that train on the same rows.

    `is_known` says that the two are data-parallel, as opposed to only agreeing.
    """
    mine, theirs = (
        [(call.identity, call.line) for own in rank.passes.values() for call in own.forwards]
        for rank in (one, other)
    )
    passes, has_same_rows = list(one.passes.values()), bool(mine) and mine == theirs
    # What is trained behind a frozen tensor-parallel model, or gathered rows, is alike by design.
    is_split = not is_known and any(own.splits and not own.team for own in passes)
    may_agree = is_split or (any(own.gathers for own in passes) and not has_same_rows)
    is_wasted = not may_agree and _get_equal_gradients(one, other)
    verdict.judged += bool(passes)
    if is_wasted or has_same_rows:
        kind, subject = "same_rows", "the rows" if has_same_rows else "the unreduced gradients"
        finding = Finding.of(
            kind,
            ("replica", one.views[0].step.number, subject),
            ranks=f"{one.number} and {other.number}",
        )
        line = mine[0][1] if mine else passes[0].line
        script.add(verdict if is_wasted else warnings, finding, line, cause("data_not_split"))


def _get_equal_gradients(one: RankRecord, other: RankRecord) -> bool:
    """Whether two ranks get equal unreduced gradients in every pass, so that one adds nothing."""
    has_any = False
    for mine, theirs in zip(one.passes.values(), other.passes.values()):
        first, second = one.of_pass[mine.number], other.of_pass[theirs.number]
        for key in (f"gradient/{name}" for name in {**mine.types, **theirs.types}):
            if key not in first and key not in second:  # it is not this weight's turn
                continue
            if key not in first or key not in second or first[key].shape != second[key].shape:
                return False
            if torch.isfinite(first[key]).all():
                # A GPU adds up in another order each time.
                near = _REORDERING * epsilon(mine.types[key[len("gradient/") :]], mine.narrowest)
                if not distance(first[key], second[key]) <= min(near, 1e-3) * norm(first[key]):
                    return False
                has_any |= bool(first[key].any())
    return has_any
