"""The link `backward`, gathered from the verdicts that each rank has reached on its own pieces."""

from __future__ import annotations

import collections
import dataclasses
from typing import Iterable, Mapping

from truestep.engine.checks.backward.invariants import judge_lost
from truestep.engine.checks.links.record import Script
from truestep.engine.views import RankRecord
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause
from truestep.findings.phrases import count
from truestep.protocol.watched import LinkVerdict

_WAYS = {
    "replayed": ("piece", "replayed in float64"),
    "called": ("piece", "judged by calling"),
    "compiled": ("compiled call", "compared"),
}


def judge_backward(script: Script, wrong_kernel: Cause | None) -> LinkVerdict:
    verdict, warnings, gaps = Verdict(), Verdict(), {}
    ways: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    passes = [(rank, own) for rank in script.ranks.values() for own in rank.passes.values()]
    if not passes:
        raise Unsupported(script.why_not("backward") or "no backward pass ran")

    def add(to: Verdict, finding: Finding, rank: RankRecord, line: str) -> None:
        finding = dataclasses.replace(finding, tensor=script.shown(finding.tensor))
        why = wrong_kernel if finding.cause in ("", "torchs_backward") else None
        script.add(to, finding, finding.line or line, why, rank.number)

    for rank, backward in sorted(passes, key=lambda pair: pair[1].number):
        pieces = backward.pieces
        verdict.absorb(dataclasses.replace(pieces.verdict, findings=[]))
        for to, own in ((verdict, pieces.verdict), (warnings, pieces.warnings)):
            for finding in own.findings:
                add(to, finding, rank, backward.line)
        for way, counts in pieces.judged.items():
            ways[way].update(counts)
        gaps.update(pieces.gaps)
    for rank in script.ranks.values():
        for finding, may_be_meant, line in _lost(rank):
            add(warnings if may_be_meant else verdict, finding, rank, line)
        for name, calls in rank.passes[max(rank.passes)].owed.items() if rank.passes else ():
            why = f"{count(calls, 'call')} of it ran other code than the rest; raise --steps"
            gaps.setdefault(name, why)
    _note(verdict, ways["called"])
    summary = _summary(ways, compared := sum(own.pieces.compared for _, own in passes))
    if any(rank.earlier for rank in script.ranks.values()):  # it may be no piece's turn
        verdict.judged += bool(compared)
    summary += f", in {count(len(passes), 'pass', 'passes')}"
    left_out = tuple(f"{name}, since {why}" for name, why in gaps.items())
    return LinkVerdict(verdict, warnings, summary, gaps=left_out)


def _lost(rank: RankRecord) -> Iterable[tuple[Finding, bool, str]]:
    """A weight counts only if no pass at all gives it a gradient, and an optimizer wants one."""
    trained = {name for own in rank.passes.values() for name in own.types}
    held = {name: own for view in rank.views for name, own in view.step.held.items()}
    trained.update(n for view in rank.views for n, own in view.step.held.items() if own.squares)
    for backward in rank.passes.values():
        lost = [own for own in backward.lost if own.name in held or own.is_in_a_recompute]
        for finding, may_be_meant in judge_lost(lost, trained, rank.step_of(backward)):
            yield finding, may_be_meant, backward.line


def _note(verdict: Verdict, called: Mapping[str, int]) -> None:
    if called:
        names = ", ".join(sorted(called))
        verdict.note(f"held to their own forward pass, which itself is not judged: {names}")
    for name, why in verdict.operators_not_judged.items():
        verdict.note(f"a call of {name} is left to `kernels`, since {why}")
    verdict.operators_not_judged.clear()


def _summary(ways: Mapping[str, Mapping[str, int]], compared: int) -> str:
    parts = [
        f"{count(sum(ways[way].values()), thing)} {how}"
        for way, (thing, how) in _WAYS.items()
        if ways.get(way)
    ]
    return ", ".join([*parts, f"{count(compared, 'saved tensor')} checked"])
