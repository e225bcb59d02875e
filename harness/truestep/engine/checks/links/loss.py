"""The link `loss`: what each term weighs over a step's micro-batches and ranks.

A mean should weigh 1 in all. Any other sum may be meant, so only one that equals a count of the
step's own, or has a divisor that is provably another count, is a failure.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Iterator, Sequence

from truestep.engine.checks.links.combine import Mix
from truestep.engine.checks.links.record import Script
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause, cause_of_factor
from truestep.findings.phrases import count
from truestep.protocol.observed import Backward, Term
from truestep.protocol.watched import LinkVerdict


@dataclass(frozen=True)
class _Sum:
    """One term over all the micro-batches of one loss."""

    parts: tuple[Term, ...]
    totals: tuple[float, ...]
    """Each part's weight in the step."""

    @property
    def term(self) -> Term:
        return self.parts[-1]

    @property
    def total(self) -> float:
        return math.fsum(self.totals)

    @property
    def tokens(self) -> int:
        return sum(part.count for part in self.parts)

    def near(self, value: float, right: float) -> bool:
        return math.isclose(value, right, rel_tol=max(1e-3, 2 * self.term.epsilon))

    @property
    def token_weights(self) -> tuple[float, float] | None:
        """The least and greatest token weight, if each micro-batch's tokens weigh the same."""
        if self.term.kind != "softmax" or not all(part.is_even for part in self.parts):
            return None
        weights = [total / part.count for total, part in zip(self.totals, self.parts)]
        return min(weights), max(weights)


@dataclass(frozen=True)
class _Loss:
    """The backward passes that are micro-batches of one loss."""

    mix: Mix
    passes: tuple[Backward, ...]
    micro_batches: int
    sums: tuple[_Sum, ...]

    @property
    def rows(self) -> int:
        return sum(own.forwards[0].rows for own in self.passes if own.forwards)


def judge_loss(script: Script, mixes: Sequence[Mix], combine: Verdict) -> LinkVerdict:
    """Judge the losses' weights. A factor put on a loss that was right is reported to `combine`."""
    firsts: dict[object, Mix] = {}  # a rank has no mix if its shards get no gradient
    for mix in sorted(mixes, key=lambda mix: (mix.view.step.number, mix.view.rank)):
        firsts.setdefault((mix.view.step.number, min(mix.passes)), mix)
    mixes = list(firsts.values())
    losses = [loss for mix in mixes for loss in _losses(mix)]
    if not losses:
        if why := script.why_not("loss"):
            raise Unsupported(why)
        passes = [own for mix in mixes for each in mix.passes.values() for own in each]
        if not passes:
            raise Unsupported("no backward pass went into a step")
        if function := passes[0].loss_function:
            raise Unsupported(f"it is computed inside {function}, where its terms cannot be seen")
        if divisor := next((d for mix in mixes for d in _unexplained_divisors(mix)), None):
            raise Unsupported(
                f"it is a sum that is divided by {divisor}, a count that is not known"
            )
        return _any_weights("it has no mean and no softmax")
    judge = _LossJudge(script, losses, combine)
    for loss in losses:
        judge.follow(loss)
    if not (judge.verdict.judged or script.why_not("loss")):
        return _any_weights("it has weights of both signs")
    passes = [own for mix in mixes for each in mix.passes.values() for own in each]
    hidden = dict.fromkeys(own.loss_function for own in passes if own.hides_a_term)
    gaps = tuple(
        f"the term from {function}, since its weights cannot be seen" for function in hidden
    )
    terms = max(sum(own.term.kind != "outer" for own in loss.sums) for loss in losses)
    totals = ", ".join(dict.fromkeys(f"{total:.3g}" for total in judge.totals[:4]))
    summary = f"{count(terms, 'term')}; the {'main one' * (terms > 1) or 'weights'}"
    summary += f" {'weighs' if terms > 1 else 'sum to'} {totals}"
    return LinkVerdict(judge.verdict, judge.warnings, summary, gaps=gaps)


def _any_weights(why: str) -> LinkVerdict:
    return LinkVerdict(unjudged=f"{why}, so any weights may be meant", applies=False)


def _unexplained_divisors(mix: Mix) -> Iterator[int]:
    """The divisors of plain sums that count something, though neither the passes nor the ranks."""
    own, ranks = mix.passes[mix.view.rank], len(mix.passes)
    usual = {1, 2, len(own), ranks, len(own) * ranks}
    divisors = (math.prod(each.term.divisors) for backward in own for each in backward.sums)
    for divisor in filter(math.isfinite, divisors):
        if math.isclose(divisor, round(divisor), rel_tol=1e-5) and round(divisor) not in usual:
            yield round(divisor)


def _means_over_the_step(passes: Sequence[Backward], ranks: int) -> dict[int, tuple[Term, ...]]:
    """By each pass's `id`, its plain sums that are divided by their count over all the passes."""
    found: dict[int, tuple[Term, ...]] = {id(own): () for own in passes}
    for sums in zip(*(own.sums for own in passes)):
        for counts in zip(*(each.counts for each in sums)):
            wholes = sum(counts), sum(counts) / ranks, sum(counts) / len(counts)
            if sum(counts) > len(counts) and all(
                any(
                    math.isclose(d, whole, rel_tol=1e-3)
                    for d in each.term.divisors
                    for whole in wholes
                )
                for each in sums
            ):
                for own, each, number in zip(passes, sums, counts):
                    total = each.term.total * number
                    found[id(own)] += (
                        dataclasses.replace(each.term, total=total, positions=number),
                    )
                break
    return found


def _losses(mix: Mix) -> Iterator[_Loss]:
    own = mix.passes[mix.view.rank]
    sites = [backward.site for backward in own]
    # A loop may end its window on another line, as one with `no_sync` does.
    is_loop = len(set(sites)) < len(sites)

    def key(backward: Backward) -> object:
        lines = frozenset(term.line for term in backward.terms)
        return lines if is_loop and lines else backward.site

    for wanted in dict.fromkeys(map(key, own)):
        passes = [b for each in mix.passes.values() for b in each if key(b) == wanted]
        parts: dict[tuple[str, str, int], list[tuple[Term, float]]] = {}
        means = _means_over_the_step(passes, len(mix.passes))
        for backward in passes:
            share = 1 / len(mix.passes) / mix.view.scale_of(backward)
            seen: list[tuple[str, str]] = []
            for term in backward.terms or means[id(backward)]:
                seen.append((term.kind, term.line))
                place = (term.kind, term.line, seen.count(seen[-1]))
                parts.setdefault(place, []).append((term, term.total * share))
        sums = tuple(_Sum(*zip(*each)) for each in parts.values())
        if sums and all(math.isfinite(each.total) for each in sums):
            yield _Loss(mix, tuple(passes), sum(key(b) == wanted for b in own), sums)


class _LossJudge:
    def __init__(self, script: Script, losses: Sequence[_Loss], combine: Verdict) -> None:
        self._script, self._losses, self._combine = script, losses, combine
        self.verdict, self.warnings = Verdict(), Verdict()
        self.totals: list[float] = []

    def _add(
        self,
        verdict: Verdict,
        loss: _Loss,
        kind: str,
        why: Cause | None,
        line: str,
        **values: float,
    ) -> None:
        where = ("loss", loss.mix.view.step.number, "the loss")
        self._script.add(verdict, Finding.of(kind, where, **values), line, why)  # type: ignore[arg-type]

    def follow(self, loss: _Loss) -> None:
        terms = [own for own in loss.sums if own.term.kind != "outer"] or list(loss.sums)
        main = max(terms, key=lambda own: (own.term.has_labels, abs(own.total)))
        factor = self._factor(loss, main)
        self.totals.append(abs(main.total * (factor or 1)))
        if any(part.is_signed for own in terms for part in own.parts) or main.total < 0:
            terms = [own for own in loss.sums if own.term.kind != "softmax"]
            if not terms:
                self.verdict.note("the loss has signed weights, so their sum proves nothing")
                return
            main = max(terms, key=lambda own: abs(own.total))
        self.verdict.judged += 1
        if factor is None:
            if not main.near(abs(main.total), 1):
                self.verdict.note(
                    f"the loss weighs {abs(main.total):.3g}, before the script edits its gradients"
                )
        elif not self._judge_divisor(loss, main, terms, factor):
            self._judge_sum(loss, main, terms, factor)
        self._judge_evenness(loss, main)

    def _factor(self, loss: _Loss, main: _Sum) -> float | None:
        """The script's factor on the gradients, or None if it cannot be judged.

        One that changes from step to step is a clipping by hand, or a count of tokens.
        """
        mix = loss.mix
        if mix.factor is None or mix.factor == 1 or main.near(main.total * mix.factor, 1):
            return mix.factor
        same = (o.mix for o in self._losses if o.mix.view.step.optimizer == mix.view.step.optimizer)
        is_constant = all(
            math.isclose(other.factor or 0, mix.factor, rel_tol=1e-3) for other in same
        )
        is_round = any(_is_round(value) for value in (mix.factor, 1 / mix.factor))
        if not (is_constant and is_round):
            return None
        if main.near(main.total, 1) and not cause_of_factor(mix.factor, _counts(loss)):
            where = ("combine", mix.view.step.number, "the gradient")
            stray = Finding.of("stray_factor", where, times=mix.factor, factor=mix.factor)
            self._script.add(self._combine, stray, mix.line, cause("multiplied_by_hand"))
            return 1.0
        return mix.factor

    def _judge_divisor(self, loss: _Loss, main: _Sum, terms: Sequence[_Sum], factor: float) -> bool:
        """Report a divisor that is another count than that of the tokens, and return True if so."""
        if not (main.term.has_labels and (weights := main.token_weights)):
            return False
        alike = [own for own in terms if own.term.line == main.term.line]  # a loss in chunks
        tokens, divisor = sum(own.tokens for own in alike), 1 / (weights[1] * factor)
        labels = [own.forwards[0].labels if own.forwards else None for own in loss.passes]
        shifted = tokens + loss.rows if None in labels else sum(filter(None, labels))
        padded = sum(part.positions for own in alike for part in own.parts)
        is_one_divisor = main.near(*weights) and not main.near(divisor, tokens)
        is_sequence = padded > loss.rows > 0
        # A shift only loses tokens. More tokens than labels are those of two losses on one line.
        if is_one_divisor and is_sequence and shifted > tokens and main.near(divisor, shifted):
            verdict, why, divisor = self.verdict, cause("divided_by_labels"), shifted
        elif not main.near(padded, tokens) and main.near(
            padded * main.total * factor / main.tokens, 1
        ):
            verdict, why, divisor = self.warnings, cause("divided_by_padded_length"), padded
        else:
            return False
        values = {"count": tokens, "divisor": divisor, "factor": tokens / divisor}
        self._add(verdict, loss, "other_divisor", why, main.term.line, **values)
        return True

    def _judge_sum(self, loss: _Loss, main: _Sum, terms: Sequence[_Sum], factor: float) -> None:
        total = abs(main.total * factor)
        wholes = [*(own.total for own in loss.sums), sum(own.total for own in terms)]
        if any(main.near(abs(whole * factor), 1) for whole in wholes):
            return
        counts = {name: n for name, n in _counts(loss).items() if n > 1}
        fitting = {
            k: n for k, n in counts.items() if main.near(total, n) or main.near(total, 1 / n)
        }
        step = loss.mix.view.step
        if step.is_stacks and (scale := step.loss_scale or 1) > 1 and main.near(total * scale, 1):
            fitting["loss_scale"] = scale  # the stack takes out a scale that it never put in
        stated = self._innocent_reading(loss, main, terms, total)
        if any(own.gathers for own in loss.passes) and main.near(total, len(loss.mix.passes)):
            stated = (
                "the loss is over gathered rows, so each rank gives only a part of its gradient"
            )
        # It may be the coefficient that it looks like, or a second division.
        is_doubtful = not stated and _looks_like_a_coefficient(main, terms, total)
        if is_doubtful and (total > 1 or (main.term.coefficient != 1 and loss.micro_batches == 1)):
            stated = f"the loss has a coefficient of {total:.3g}"
        if stated or not fitting:
            self.verdict.note(stated or f"the weights of the loss sum to {self.totals[0]:.3g}")
            return
        # One division by the square: the window is short, and no other step shows a full one.
        is_short = total < 1 and not any(main.near(d, 1 / total) for d in main.term.divisors)
        is_short &= any(main.near(d, loss.micro_batches / total) for d in main.term.divisors)
        line = loss.mix.line if factor != 1 else ""
        self._add(
            self.warnings if is_doubtful or (is_short and factor == 1) else self.verdict,
            loss,
            "weights_sum",
            cause_of_factor(total, fitting),
            line or loss.passes[-1].line,
            total=total,
            factor=total,
        )

    def _innocent_reading(
        self, loss: _Loss, main: _Sum, terms: Sequence[_Sum], total: float
    ) -> str:
        earlier = (
            w for rank in self._script.ranks.values() if rank.earlier for w in rank.earlier.views
        )
        usual = (len(w.passes) for w in earlier if w.step.optimizer == loss.mix.view.step.optimizer)
        full = max([*(other.micro_batches for other in self._losses), *usual])
        if loss.micro_batches < full and main.near(total * full, loss.micro_batches):
            return f"a short window of {loss.micro_batches} micro-batches is divided by {full}"
        weights = main.token_weights
        if weights and main.tokens > len(main.parts):
            for divisor in (1, len(loss.mix.passes), len(main.parts)):
                if main.near(weights[1] * divisor, 1):
                    return "the loss is a sum over its tokens or rows"
            if main.tokens > loss.rows > 0 and main.near(weights[1] * loss.rows, 1):
                return "the loss is a sum within each row, and a mean over the rows"
        is_its_count = main.term.kind == "mean" and main.near(main.term.positions, total)
        if is_its_count and len(main.term.divisors) == 1:
            return "the loss is a sum over its rows, and a mean over the micro-batches"
        halves = [own for own in terms if main.near(abs(own.total), abs(main.total))]
        if main.near(total, 0.5) and len(halves) == 2:
            return "the loss is the average of two terms"
        return ""

    def _judge_evenness(self, loss: _Loss, main: _Sum) -> None:
        weights = main.token_weights
        if weights and main.near(min(main.totals), max(main.totals)) and not main.near(*weights):
            spread, why = weights[1] / weights[0], cause("mean_of_means")
            self._add(self.warnings, loss, "mean_of_means", why, main.term.line, spread=spread)


def _looks_like_a_coefficient(main: _Sum, terms: Sequence[_Sum], total: float) -> bool:
    is_plain_labels = main.term.has_labels and len(terms) == 1
    coefficient = abs(main.term.coefficient)
    is_written = not main.near(coefficient, 1) and main.near(total, coefficient)
    is_half = main.near(total, 0.5) and (is_written or not is_plain_labels)
    return is_half or (is_written and not is_plain_labels)


def _counts(loss: _Loss) -> dict[str, float]:
    ranks, own = len(loss.mix.passes), loss.micro_batches
    return {"micro_batches": own, "replicas": ranks, "all_micro_batches": own * ranks}


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-4) or (
        value > 1 and math.isclose(value, 2 ** round(math.log2(value)), rel_tol=1e-4)
    )
