"""The link `resume`: where a second command takes up the first, and what it has lost."""

from __future__ import annotations

import dataclasses
import operator
from typing import Iterator, Mapping, Sequence

from torch import Tensor

from truestep.engine.checks.links.pairs import (
    Side,
    compare_gradients,
    is_same,
    other_settings,
    rounding_between,
)
from truestep.engine.checks.links.record import Script
from truestep.engine.measure.floors import distance, norm
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.findings.phrases import count
from truestep.protocol.watched import LinkVerdict


def judge_resume(first: Script, second: Script) -> LinkVerdict:
    first.require("resume")
    if not second.steps:
        raise Unsupported("the second command took no step")
    sides, resumed = [Side(first, place) for place in range(first.steps)], Side(second, 0)
    place = _taken_up_at(sides, resumed)
    overlap = min(first.steps - place, second.steps)
    course = _Course(sides, place, [resumed, *(Side(second, n) for n in range(1, overlap))])
    judge = _ResumeJudge(sides[0], course)
    if place == 0:
        where = ("load", 0, "the checkpoint")
        judge.add(Finding.of("not_as_saved", where), cause("nothing_restored"))
        return LinkVerdict(judge.verdict, summary="the second command takes up at step 0")
    judge.state(sides[place], resumed)
    for side, later in zip(sides[place:], course.resumed):
        judge.step(side, later)
    summary = f"takes up after step {place}; {count(overlap, 'step')} compared"
    return LinkVerdict(judge.verdict, judge.warnings, summary)


def _share_equal(right: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> float:
    ways = [rounding_between(own, found[key]) for key, own in right.items() if key in found]
    return (ways.count("") + 0.5 * sum(map(bool, ways))) / max(1, len(right))


def _taken_up_at(sides: Sequence[Side], resumed: Side) -> int:
    weights, state = resumed.before, resumed.state
    if weights.keys().isdisjoint(name for side in sides for name in side.holders):
        raise Unsupported("the two commands train weights of other names")
    start = {n: w for side in reversed(sides) for n, w in side.before.items()}
    moved = {
        name
        for side in sides
        for name, own in side.after.items()
        if rounding_between(start[name], own) != ""
    }

    def likeness(place: int) -> tuple[float, ...]:
        side = sides[place]
        own = {name: w for name, w in side.before.items() if name in moved}
        has_settings = not any(other_settings(side, resumed, "load"))
        # What is back at its start is what was lost, so it says nothing of the place.
        back = {name: w for name, w in weights.items() if name in start and name in moved}
        kept = {n: w for n, w in back.items() if rounding_between(start[n], w) is None}
        counted = _share_equal(own, kept) + _share_equal(side.state, state)
        return counted, _share_equal(own, weights), side.rows == resumed.rows, has_settings

    scores = [likeness(place) for place in range(len(sides))]
    place = max(range(len(sides)), key=lambda place: scores[place])
    saves = sorted({n for rank in sides[0].script.ranks.values() for n in rank.process.saves})
    is_fresh = scores[place][1] > 0.5 and not state
    if scores[place][0] > 0 or (is_fresh and saves):
        return place
    saved = f"saved after step {', '.join(map(str, saves))}" if saves else "saved nothing"
    raise Unsupported(
        f"no step overlaps: the first command was ended after step {len(sides) - 1} and {saved}, "
        "and the second begins at none of its steps; save sooner or raise --steps, and resume "
        "from a checkpoint that this run writes"
    )


@dataclasses.dataclass(frozen=True)
class _Course:
    """Says what became of the schedule and of the data, from all the steps of both commands."""

    sides: Sequence[Side]
    place: int
    resumed: Sequence[Side]
    """The second command's steps, for as long as the first has its own beside them."""

    def of_schedule(self, name: str) -> Cause | None:
        """Why a weight has another rate."""
        right, found = self.sides[self.place].headway.schedules, self.resumed[0].headway.schedules
        if len(right) != len(found) or not any(self.sides[-1].headway.schedules):
            return self._of_rates(name)
        if found != right and found == self.sides[0].headway.schedules:
            return cause("schedule_not_loaded")
        for side, later in zip(self.sides[self.place :], self.resumed):
            counts = zip(side.headway.schedules, later.headway.schedules)
            if lead := max((theirs - ours for ours, theirs in counts), key=abs, default=0):
                return _off_by(lead)
        return cause("other_schedule")

    def _of_rates(self, name: str) -> Cause | None:
        """With no scheduler's count, slide the second command's rates along the first's."""
        right, found = (
            [side.settings(name).get("lr") for side in own if name in side.holders]
            for own in (self.sides, self.resumed)
        )
        if len(right) < len(self.sides):
            return None
        # The first rate may be the one that the optimizer's state brought back.
        skips = int(is_same(found[0], right[self.place]))
        for start in sorted(range(len(right)), key=lambda n: (n > 0, abs(n - self.place))):
            pairs = list(zip(right[start:], found))[skips:]
            if start != self.place and pairs and all(is_same(*pair) for pair in pairs):
                return _off_by(start - self.place) if start else cause("schedule_not_loaded")
        return None

    def of_rows(self) -> Cause | None:
        """Why the batches are others."""
        if self.resumed[0].rows == self.sides[0].rows != self.sides[self.place].rows:
            return cause("data_starts_again")
        seen, due, found = (
            [row for side in own for row in side.row_digests]
            for own in (self.sides[: self.place], self.sides[self.place :], self.resumed)
        )
        # Equal rows say nothing of the place, as when a model's first input is a class or a time.
        if len(set(found)) > 1 and len(set(seen + due)) > len(seen + due) / 2:
            rows, least = seen + due, max(2, len(self.resumed[0].row_digests) // 2)
            for start in sorted(range(len(rows) - least + 1), key=lambda n: abs(n - len(seen))):
                if start != len(seen) and all(map(operator.eq, rows[start:], found)):
                    name = "rows_lost" if start > len(seen) else "rows_repeated"
                    return cause(name, rows=count(abs(start - len(seen)), "row"))
        return self._of_shuffle(seen, due, found)

    def _of_shuffle(self, seen: list[int], due: list[int], found: list[int]) -> Cause | None:
        before, after = (side.headway.drawn for side in self.sides[self.place - 1 :][:2])
        now, trained = self.resumed[0].headway.drawn, set(seen)
        again = sum(row in trained for row in found) if trained.isdisjoint(due) else 0
        is_shuffled = bool(after and now and after.is_shuffled and after.digest != now.digest)
        if before and after and before.epoch != after.epoch:
            return cause("other_shuffle") if is_shuffled else None
        if again and before and after:
            were = f": {again} of the next {len(found)} had been trained on before the save"
            return cause("rows_reshuffled", count=were)
        return cause("rows_reshuffled", count="") if is_shuffled and before else None


def _off_by(lead: int) -> Cause:
    steps = "a step" if abs(lead) == 1 else count(abs(lead), "step")
    return cause("resumed_ahead" if lead > 0 else "resumed_behind", steps=steps)


class _ResumeJudge:
    def __init__(self, start: Side, course: _Course) -> None:
        self._course = course
        self._start, self.verdict, self.warnings = start, Verdict(), Verdict()
        self._has_parted = False

    def add(self, finding: Finding, why: Cause | None, is_doubtful: bool = False) -> None:
        self._has_parted = True
        self._start.script.add(self.warnings if is_doubtful else self.verdict, finding, cause=why)

    def _lost(
        self, step: int, right: Mapping[str, Tensor], found: Mapping[str, Tensor]
    ) -> Iterator[tuple[Finding, Cause | None]]:
        for name, own in right.items():
            self.verdict.judged += 1
            if name not in found:
                yield Finding.of("missing", ("load", step, name)), None
            elif (way := rounding_between(own, found[name])) != "":
                is_alike = own.shape == found[name].shape and norm(own.double()) > 0
                error = distance(found[name], own) / norm(own.double()) if is_alike else None
                finding = Finding.of("not_as_saved", ("load", step, name), error=error)
                yield finding, cause(f"through_{way}") if way else None

    def state(self, side: Side, resumed: Side) -> None:
        step, weights, found = side.step.number - 1, side.before, resumed.before
        opening = resumed.opening()
        # A script may call its model once before it loads the checkpoint.
        is_outdated = any(
            rounding_between(w, opening[n]) is None for n, w in found.items() if n in opening
        )
        others = {n: w for n, w in side.opening().items() if n in opening and n not in weights}
        start = {**self._start.opening(), **self._start.before}
        idle = [label for own, _ in side.rank.openings.values() for label in own.idle_models]
        right, found = {**weights, **({} if is_outdated else others)}, {**opening, **found}
        for finding, why in self._lost(step, right, found):
            name = finding.tensor
            is_initial = (
                name in start and name in found and rounding_between(start[name], found[name]) == ""
            )
            why = why or (cause("weights_not_loaded") if is_initial else None)
            is_unused = idle.count(name.partition(".")[0]) >= len(side.rank.openings) - 1 > 0
            # A copy that never moves, as of the best model so far, is no part of the training.
            is_still = name in start and rounding_between(start[name], right[name]) == ""
            self.add(finding, why, is_doubtful=is_unused and is_still)
        state = resumed.state
        has_weights = not self.verdict.findings
        for finding, why in self._lost(step, side.state, state):
            slot = finding.tensor.partition("/")[0]
            is_empty = not any(own.any() for own in state.values())
            if is_empty:
                why = cause("optimizer_not_loaded" if has_weights else "optimizer_reset")
            elif slot == "step" and not why:
                why = cause("step_count_lost")
            if finding.kind != "missing" or side.state[finding.tensor].any():
                self.add(dataclasses.replace(finding, stage="optimizer"), why)

    def step(self, side: Side, resumed: Side) -> None:
        number = side.step.number
        for finding in other_settings(side, resumed, "load"):
            setting, _, name = finding.tensor.partition(" of ")
            self.add(finding, self._course.of_schedule(name) if setting == "lr" else None)
        for what, right, found in (
            ("the loss scale", side.step.loss_scale, resumed.step.loss_scale),
            ("the scaler's count of steps", side.step.scale_growth, resumed.step.scale_growth),
        ):
            if right is not None and found is not None and right != found:
                finding = Finding.of(
                    "other_number", ("load", number, what), found=found, right=right
                )
                self.add(finding, cause("scaler_not_loaded"))
        if side.rows != resumed.rows:
            why = self._course.of_rows()
            self.add(Finding.of("differs", ("load", number, "the batch")), why, is_doubtful=True)
        if side.draws != resumed.draws and len(side.draws) == len(resumed.draws):
            where = ("load", number, "the random state")
            self.add(Finding.of("differs", where), cause("random_state_lost"), is_doubtful=True)
        if not self._has_parted and side.draws == resumed.draws and not side.step.is_skipped:
            self._follow(side, resumed)

    def _follow(self, side: Side, resumed: Side) -> None:
        """Compare the next gradient and update, in which whatever else a script keeps shows."""
        names = [name for name in side.holders if name in resumed.holders]
        own = compare_gradients(side, resumed, names)
        is_exact = _share_equal(side.gradients, resumed.gradients) == 1
        side.script.absorb(self.verdict, own, "", cause("something_else_lost"))
        self._has_parted |= bool(own.findings)
        for finding, _ in self._lost(
            side.step.number, side.after if is_exact else {}, resumed.after
        ):
            self.add(dataclasses.replace(finding, stage="update"), cause("something_else_lost"))
        self._has_parted |= not is_exact  # by rounding, which later steps would magnify
