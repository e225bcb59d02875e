"""Whether a script's averaged copies follow its weights, by fitting e' = d·e + (1 - d)·w."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterator, Sequence

import torch
from torch import Tensor

from truestep.engine.checks.links.record import Script, some
from truestep.engine.views import RankRecord, Tensors
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.protocol.saved import Average

_QUICK = 0.3
_SLOWEST_RISE = 2e-4
"""A warm-up raises a small decay by more than this in each step."""
_SIGMAS, _SPACINGS = 5, 4
_STUCK = 8, 64
"""So many spacings from its weight, a value that is averaged in earnest has to move."""
_FEW = 8


@dataclass(frozen=True)
class _Decay:
    value: float
    doubt: float


@dataclass(frozen=True)
class _Interval:
    """One average between two openings."""

    step: int
    average: Average
    before: Tensors
    after: Tensors

    def values(self, name: str, side: str) -> tuple[Tensor, Tensor]:
        key = f"average/{self.average.name}/{name}/{side}"
        return self.before[key], self.after[key]

    def moved(self, side: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if not torch.equal(*self.values(name, side))]

    @property
    def followers(self) -> list[str]:
        return self.moved("copy", self.average.weights)

    @property
    def dtype(self) -> torch.dtype:
        return self.values(self.average.weights[0], "copy")[1].dtype

    def joined(self, side: str, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        pairs = [self.values(name, side) for name in names]
        return torch.cat([a.double() for a, _ in pairs]), torch.cat([b.double() for _, b in pairs])

    def decay(self) -> _Decay | None:
        """None unless the blend explains the copy's move. It may come before the step or after."""
        if not (names := self.followers):
            return None
        old, new = self.joined("copy", names)
        noise = torch.finfo(self.dtype).eps * float(new.norm())
        for weight in reversed(self.joined("trained", names)):
            if size := float((gap := old - weight).norm()):
                decay = float((new - weight) @ gap) / size**2
                if float((new - weight - decay * gap).norm()) <= _SPACINGS * noise:
                    return _Decay(decay, _SIGMAS * noise / size / math.sqrt(len(gap)))
        return None

    def spacings_away(self, names: Sequence[str]) -> Tensor:
        """How far the copy was from the weights, in its own type's spacings."""
        old, weight = self.joined("copy", names)[0], self.joined("trained", names)[1]
        kind = torch.finfo(self.dtype)
        return (old - weight).abs() / (old.abs().clamp(min=kind.tiny) * kind.eps)


def judge_averages(script: Script, verdict: Verdict, warnings: Verdict) -> int:
    """Return the number of copies that follow the weights, or are meant to."""
    judged = set()
    for rank in script.ranks.values():
        earlier = _intervals(rank.earlier) if rank.earlier else {}
        for name, intervals in _intervals(rank).items():
            found = list(_findings(intervals, earlier.get(name, [])))
            for kind, why, values in found[:1]:
                where = ("saved", intervals[-1].step, name)
                finding = Finding.of(kind, where, **values)  # type: ignore[arg-type]
                script.add(warnings, finding, "", why, rank.number)
            if found or any(own.decay() for own in intervals):
                judged.add(name)
                verdict.judged += len(intervals[-1].average.weights)
    return len(judged)


def _intervals(rank: RankRecord) -> dict[str, list[_Interval]]:
    found: dict[str, list[_Interval]] = {}
    openings = [rank.openings[steps] for steps in sorted(rank.openings)]
    for (first, before), (second, after) in zip(openings, openings[1:]):
        olds = {own.name: (own.weights, own.buffers) for own in first.averages}
        for own in second.averages:
            if olds.get(own.name) == (own.weights, own.buffers):
                interval = _Interval(second.steps, own, before, after)
                sides = [interval.values(name, "copy") for name in (*own.weights, *own.buffers)]
                if all(one.shape == other.shape for one, other in sides):
                    found.setdefault(own.name, []).append(interval)
    return found


def _findings(
    intervals: Sequence[_Interval], earlier: Sequence[_Interval]
) -> Iterator[tuple[str, Cause | None, dict[str, object]]]:
    average = intervals[-1].average
    intervals = [own for own in intervals if own.average.weights == average.weights]
    blends = [(own, decay) for own in intervals if (decay := own.decay())]
    if _is_stuck(intervals):
        dtype = str(intervals[-1].dtype).rpartition(".")[2]
        yield "average_stuck", cause("blend_rounds_away"), {"dtype": dtype}
    if len(blends) > 1:
        decays = [decay for _, decay in blends]
        if _is_too_quick(decays):
            yield "average_too_quick", cause("decay_swapped"), {"decay": decays[-1].value}
        if names := _left_behind(blends):
            yield "average_in_part", None, {"names": some(names)}
        moved = {name for own in intervals for name in own.moved("trained", own.average.buffers)}
        is_kept_up = any(own.moved("copy", own.average.buffers) for own in intervals)
        if moved and not is_kept_up:
            yield (
                "average_without_buffers",
                cause("parameters_alone"),
                {"names": some(sorted(moved))},
            )
    if _has_stopped(intervals, earlier):
        yield "average_stopped", None, {"earlier": earlier[-1].step}


def _is_too_quick(decays: Sequence[_Decay]) -> bool:
    """A warm-up is exactly 0 or rises, and a hard copy is 0."""
    values, doubt = [own.value for own in decays], max(own.doubt for own in decays)
    is_constant = max(values) - min(values) <= 2 * doubt + 1e-6 < _SLOWEST_RISE
    return is_constant and 4 * doubt + 1e-6 < min(values) and max(values) < _QUICK


def _left_behind(blends: Sequence[tuple[_Interval, _Decay]]) -> list[str]:
    """The tensors that stand still, though the others' decay would have moved them."""
    return [
        name
        for name in blends[-1][0].average.weights
        if all(name not in own.followers for own, _ in blends)
        and any(own.moved("trained", [name]) for own, _ in blends)
        and any(
            float(own.spacings_away([name]).median()) * (1 - decay.value) > _SPACINGS
            for own, decay in blends
        )
    ]


def _is_stuck(intervals: Sequence[_Interval]) -> bool:
    written = [own for own in intervals if own.average.is_written]
    if len(written) < 2 or torch.finfo(written[-1].dtype).bits > 16:
        return False
    due = 0
    for own in written:
        away = own.spacings_away(own.average.weights)
        old, new = own.joined("copy", own.average.weights)
        band = (away > _STUCK[0]) & (away < _STUCK[1])
        if not torch.equal(old[band], new[band]):
            return False
        due += int(band.sum())
    return due >= _FEW


def _has_stopped(intervals: Sequence[_Interval], earlier: Sequence[_Interval]) -> bool:
    def of_updates(all_: Sequence[_Interval]) -> list[_Interval]:
        return [own for own in all_ if own.moved("trained", own.average.weights)]

    decays = [own.decay() for own in of_updates(earlier)]
    followed = len(decays) > 1 and all(own and own.doubt < own.value < 1 for own in decays)
    return followed and len(of_updates(intervals)) > 1 and not any(o.followers for o in intervals)
