"""One job of a command as the links see it, and how they name its tensors in findings."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import torch

from truestep.engine.measure.floors import report
from truestep.engine.views import RankRecord, StepView, add_up
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause
from truestep.findings.phrases import count


class Script:
    """One job of a command: the ranks that train together.

    `asked_updates` were asked of it, though with `--resume` it takes one more. `keep` stores the
    data of a program that repeats a wrong call.
    """

    def __init__(
        self, ranks: Iterable[RankRecord], asked_updates: int, keep: Callable[[str, object], None]
    ) -> None:
        self.ranks = chosen = {rank.number: rank for rank in ranks}
        self.asked_updates, self.keep = asked_updates, keep
        self._is_whole = add_up(chosen)
        self.steps = min((len(rank.views) for rank in chosen.values()), default=0)
        self.size = max((rank.process.ranks for rank in chosen.values()), default=1)
        held = {name for view in self.views() for name in view.step.held}
        labels = {name.partition(":")[0] for name in held} - {""}
        self._only_model = f"{labels.pop()}:" if len(labels) == 1 else ":"

    def at(self, place: int) -> list[StepView]:
        """Every rank's step of this place, from 0."""
        return [rank.views[place] for rank in self.ranks.values()]

    def views(self) -> Iterator[StepView]:
        return (view for place in range(self.steps) for view in self.at(place))

    def lane(self, rank: int, others: Iterable[int]) -> tuple[int, ...]:
        """Those of the `others` that do the same part of the work as `rank`, on their own rows."""

        def role(own: RankRecord) -> object:
            return own.stages, own.team.index(own.number)

        return tuple(n for n in others if role(self.ranks[n]) == role(self.ranks[rank]))

    def one_of_each_stage(self) -> list[RankRecord]:
        firsts: dict[object, RankRecord] = {}
        for rank in self.ranks.values():
            firsts.setdefault(rank.stages, rank)
        return list(firsts.values())

    @functools.cached_property
    def averages_weights(self) -> bool:
        """Whether its ranks part in a step, and the script then brings all of them together."""

        def is_alike(place: int, when: str) -> bool:
            ours, *theirs = (getattr(view, when) for view in self.at(place))
            pairs = ((own, other.get(name)) for other in theirs for name, own in ours.items())
            return all(other is not None and torch.equal(one, other) for one, other in pairs)

        places = range(1, self.steps)
        return any(is_alike(n, "before") and not is_alike(n - 1, "after") for n in places)

    def shown(self, name: str) -> str:
        """A name as findings show it: without its model's class, if only one model is trained."""
        return (
            name.replace(self._only_model, "", name.startswith(self._only_model))
            .replace(":", ".")
            .lstrip(".")
        )

    def require(self, link: str) -> None:
        if not self.steps:
            raise Unsupported(self.why_not(link) or "no optimizer took a step")
        if not self._is_whole:
            raise Unsupported("some of the ranks that hold parts of its tensors left no record")

    def why_not(self, link: str) -> str:
        reasons = (rank.process.unjudged.get(link, "") for rank in self.ranks.values())
        return next(filter(None, reasons), "")

    def add(
        self,
        verdict: Verdict,
        finding: Finding,
        line: str = "",
        cause: Cause | None = None,
        rank: int | None = None,
    ) -> None:
        """Add a finding with its line, cause and rank. A tensor is reported once."""
        report(verdict, self.placed(finding, line, rank).because(cause))

    def placed(self, finding: Finding, line: str, rank: int | None) -> Finding:
        return dataclasses.replace(finding, line=line, rank=rank if len(self.ranks) > 1 else None)

    def absorb(self, verdict: Verdict, own: Verdict, *place: Any) -> None:
        """Take `own` into `verdict`, with each of its findings as `add` does for that `place`."""
        verdict.absorb(dataclasses.replace(own, findings=[]))
        for finding in own.findings:
            self.add(verdict, finding, *place)


def epsilon(*types: str) -> float:
    return max(torch.finfo(getattr(torch, kind)).eps for kind in (*filter(None, types), "float32"))


def gaps_by_reason(names: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    """A gap's text for each reason, from the tensors that were not judged for it."""
    return tuple(f"{some(list(dict.fromkeys(own)))}, since {why}" for why, own in names.items())


def some(names: Sequence[str]) -> str:
    return names[0] + f" and {count(len(names) - 1, 'other')}" * (len(names) > 1)
