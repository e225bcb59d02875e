"""Half of the link `objective`: what a loss's targets are, and whether it trains on any.

A target that is its own position's input is only stated. A model may shift or mask after its
embedding, so it takes a probe to show that a prediction sees its target.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Sequence

from truestep.engine.checks.links.record import Script
from truestep.engine.views import StepView
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.phrases import count
from truestep.findings.rows import PADDING, TargetRow, place_in_words
from truestep.protocol.observed import Backward
from truestep.protocol.targets import LossTargets, TermTargets
from truestep.protocol.watched import LinkVerdict

_LEAST_MATCHES, _LEAST_ENDS = 16, 2
_MOST_MARKS, _MOST_IDS = 64, 16


@dataclass
class _Head:
    """One term of a loss, over all the passes."""

    step: int
    parts: list[TermTargets] = field(default_factory=list)

    def total(self, name: str) -> int:
        return sum(getattr(part, name) or 0 for part in self.parts)

    @property
    def line(self) -> str:
        return self.parts[0].line

    @property
    def shift(self) -> int | None:
        """The shift that most passes show, if none of those that show one shows another."""
        shifts = [part.shift for part in self.parts if part.shift is not None]
        is_usual = 2 * len(shifts) > sum(bool(part.counted and part.row) for part in self.parts)
        return shifts[0] if is_usual and len(set(shifts)) == 1 else None


def judge_targets(script: Script) -> LinkVerdict:
    passes = {
        (view.rank, own.number): (view.step.number, own, own.targets)
        for view in reversed(list(script.views()))
        for own in view.passes
        if own.targets is not None
    }
    if not passes and (finding := _never_backward(script)):
        return LinkVerdict(Verdict([finding], judged=script.steps), summary="no backward pass")
    if not passes:
        why = script.why_not("objective")
        return LinkVerdict(unjudged=why or "no backward pass went into a step", applies=bool(why))
    judge = _TargetsJudge(script, [passes[key] for key in sorted(passes)])
    judge.judge_emptiness()
    judge.judge_form()
    judge.judge_shifts()
    judge.judge_padding_and_ends()
    return LinkVerdict(judge.verdict, judge.warnings, judge.show())


def _never_backward(script: Script) -> Finding | None:
    """A loop that calls its model and its optimizer, and nothing in between.

    An optimizer that needs no gradients moves the weights, and a loop that only winds a schedule
    forward calls no model.
    """
    views, ranks = list(script.views()), script.ranks.values()
    if script.steps < 2 or script.why_not("objective") or any(rank.passes for rank in ranks):
        return None
    if any(view.gradients for view in views) or not all(len(rank.openings) > 1 for rank in ranks):
        return None
    first, last = views[0], script.at(script.steps - 1)[0]
    if not all(
        name in last.after and own.equal(last.after[name]) for name, own in first.before.items()
    ):
        return None
    where = ("objective", first.step.number, "the loss")
    finding = Finding.of("trains_on_nothing", where, steps=script.steps)
    return dataclasses.replace(finding, line=first.step.line).because(cause("no_backward"))


class _TargetsJudge:
    def __init__(self, script: Script, passes: Sequence[tuple[int, Backward, LossTargets]]) -> None:
        self._script, self._passes = script, passes
        self.verdict, self.warnings = Verdict(judged=len(passes)), Verdict()
        heads: dict[tuple[str, int | None], _Head] = {}
        for step, _, loss in passes:
            for term in loss.terms:
                # Heads that look further ahead are often computed on one line.
                has_peers = any(o.line == term.line and o is not term for o in loss.terms)
                key = term.line, term.shift if has_peers else None
                heads.setdefault(key, _Head(step)).parts.append(term)
        self._all_heads = list(heads.values())
        self._heads = [head for head in heads.values() if head.total("counted")]
        lines = {t.line for _, own, _ in passes for t in own.terms if t.kind != "outer"}
        self._has_one_term = len(lines) <= 1 and len(self._heads) <= 1

    def _add(
        self, fails: bool, step: int, kind: str, why: str, line: str, **values: object
    ) -> None:
        finding = Finding.of(kind, ("objective", step, "the loss"), **values)  # type: ignore[arg-type]
        finding = dataclasses.replace(finding, line=line).because(cause(why) if why else None)
        verdict = self.verdict if fails else self.warnings
        if all((own.kind, own.line) != (kind, line) for own in verdict.findings):
            verdict.findings.append(finding)

    def judge_emptiness(self) -> None:
        steps: dict[int, bool] = {}
        for view in (own for own in self._script.views() if not own.step.is_skipped):
            steps[view.step.number] = steps.get(view.step.number, True) and _is_idle(view)
        step, first, _ = self._passes[0]
        why = self._why_idle()
        is_unlabelled = all(_has_no_labels(own) for _, own, _ in self._passes)
        line = next((head.line for head in self._all_heads), "") or first.line
        if len(steps) > 1 and all(steps.values()):
            # Without a cause, it may be a margin that these few batches keep.
            self._add(bool(why), step, "trains_on_nothing", why, line, steps=len(steps))
        elif len(steps) > 1 and is_unlabelled and not self._heads:
            self._add(False, step, "no_targets", why, line, steps=len(steps))
        elif idle := sum(steps.values()):
            self.verdict.note(f"every gradient is zero in {idle} of {count(len(steps), 'step')}")

    def _why_idle(self) -> str:
        if any(loss.ignores_labels or _has_no_labels(own) for _, own, loss in self._passes):
            return "labels_ignored"
        is_cut = any(loss.multiplies_by_zero for _, _, loss in self._passes)
        return "weights_zero" if not self._heads and (is_cut or self._all_heads) else ""

    def judge_form(self) -> None:
        for step, _, loss in self._passes:
            for odd in loss.oddities:
                if odd.shapes:
                    one, other = map(list, odd.shapes)
                    values = {"one": one, "other": other}
                    self._add(False, step, "rows_crossed", "axis_of_one", odd.line, **values)
                    continue
                first, second = odd.squashes
                has_labels = second == "sigmoid" or bool(self._heads)
                fails = first == second and self._has_one_term and has_labels
                words = {"first": first, "second": second}
                self._add(fails, step, "squashed_twice", "takes_logits", odd.line, **words)

    def judge_shifts(self) -> None:
        known = [head for head in self._heads if head.total("matches") >= _LEAST_MATCHES]
        shifts = sorted({head.shift for head in known if head.shift is not None})
        if len(shifts) > 1:
            places = ", ".join(map(str, shifts))
            self.verdict.note(f"the terms of the loss predict the tokens {places} places on")
        elif shifts and shifts[0] not in (0, 1):
            head = next(head for head in known if head.shift is not None)
            why = {2: "shifted_twice", -1: "shifted_backwards"}.get(shifts[0], "")
            fails = shifts[0] == 2 and self._has_one_term
            self._add(fails, head.step, "misaligned", why, head.line, what=place_in_words(*shifts))

    def judge_padding_and_ends(self) -> None:
        for head in (own for own in self._heads if own.shift is not None):
            # Once, a text may end in a run of one token by chance.
            if sum(part.padding > 0 for part in head.parts) >= min(2, len(head.parts)):
                values = {"padding": head.total("padding"), "count": head.total("counted")}
                self._add(False, head.step, "counts_padding", "padding_kept", head.line, **values)
        decoders = [head for head in self._heads if head.shift == 1]
        if any(head.total("ends") for head in decoders):
            return
        for head in decoders:
            if (ends := head.total("ignored_ends")) >= _LEAST_ENDS:
                self._add(False, head.step, "never_ends", "end_ignored", head.line, count=ends)
            elif any(
                part.ends == 0 and part.row and PADDING in part.row.marks for part in head.parts
            ):
                self.verdict.note("no target in these steps is the token that ends a text")

    def show(self) -> str:
        """Put one row into the verdict, and return the link's summary."""
        if not self._all_heads:
            if all(_has_no_labels(own) for _, own, _ in self._passes):
                return "no targets"
            return "the form of a loss without class labels"
        main = max(self._all_heads, key=lambda head: (head.shift == 1, head.total("counted")))
        counted, positions = main.total("counted"), main.total("positions")
        if rows := [part.row for part in main.parts if part.row]:
            row = max(rows, key=lambda row: len(row.legend))
            row = dataclasses.replace(row, shift=main.shift, share=counted / positions)
            self.verdict.row = row
            self.verdict.note(row.caption)
            self.verdict.note(_in_a_line(row))
            if row.inputs:
                self.verdict.note(f"its inputs and targets: {_ids(row)}")
        return f"{count(counted, 'target')} at {count(positions, 'position')}"


def _has_no_labels(backward: Backward) -> bool:
    return {call.labels for call in backward.forwards} - {None} == {0}


def _is_idle(view: StepView) -> bool:
    """Whether backward passes ran for this step, and gave nothing but zeros."""
    given = (view.of_pass[own.number] for own in view.passes)
    is_given = any(bool(own[key].any()) for own in given for key in own)
    is_held = any(held.squares for held in view.step.held.values())  # of more than a sample
    return bool(view.passes) and not (is_given or is_held)


def _in_a_line(row: TargetRow) -> str:
    marks = row.marks
    if len(marks) > _MOST_MARKS:
        runs = [f"{mark}×{len(list(run))}" for mark, run in itertools.groupby(marks)]
        marks = " ".join(runs[:12]) + " …" * (len(runs) > 12 or len(row.marks) < row.length)
    legend = ", ".join(f"{mark} {words}" for mark, words in row.legend.items())
    return f"one row of {row.length:,} positions is {marks} ({legend})"


def _ids(row: TargetRow) -> str:
    """The ids from just before the first target."""
    start = max(0, next((n for n, own in enumerate(row.targets) if own >= 0), 0) - 2)
    pairs = list(zip(row.inputs, row.targets))[start : start + _MOST_IDS]
    said = " ".join(f"{one}→{other}" if other >= 0 else str(one) for one, other in pairs)
    return "… " * bool(start) + said + " …" * (start + _MOST_IDS < row.length)
