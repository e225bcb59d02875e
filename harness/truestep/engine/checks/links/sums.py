"""Finding the sum of backward passes that an optimizer's gradients really are."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Iterator, Sequence

import torch
from torch import Tensor

from truestep.engine.checks.links.record import epsilon
from truestep.engine.measure.floors import LEAST_FLOOR, MARGIN, distance, nearest_mix, norm
from truestep.engine.views import StepView

_MOST_FITS = 8
_HALF_SUBNORMAL = 2.0**-24


@dataclass(frozen=True)
class Guess:
    ranks: tuple[int, ...]
    """The ranks that are averaged."""
    dropped: int = 0
    """How many of the first passes are not in the sum."""
    is_stale: bool = False


@dataclass(frozen=True)
class Fit:
    guess: Guess
    factor: float
    names: tuple[str, ...]


class Sums:
    """The sums of one rank's step. `peers` are the same step on the ranks that may go into it."""

    def __init__(self, view: StepView, peers: Sequence[StepView], is_known: bool) -> None:
        self.view, self._is_known = view, is_known
        self._peers = {peer.rank: peer for peer in peers}
        self._terms: dict[tuple[int, str], list[Tensor | None]] = {}

    def given(self, name: str) -> Tensor:
        view = self.view
        return view.own(name, view.gradients.get(name, 0 * view.before[name]).double())

    def _clipping(self, peer: StepView, name: str, since: int) -> float:
        edits = (self.view if self._is_known else peer).edits
        clips = (e for e in edits if e.kind == "clip_norm" and e.after >= since)
        return math.prod(edit.factor for edit in clips if name in edit.names)

    def terms(self, rank: int, name: str) -> list[Tensor | None]:
        """Each pass's gradient, unscaled and clipped as the recorded calls did."""
        if (rank, name) not in self._terms:
            peer = self._peers[rank]
            found: list[Tensor | None] = []
            for backward in peer.passes:
                own = peer.of_pass[backward.number].get(f"gradient/{name}")
                if own is not None and own.shape == self.view.before[name].shape:
                    factor = self._clipping(peer, name, backward.number) / peer.scale_of(backward)
                    found.append(self.view.own(name, own.double()) * factor)
                else:
                    found.append(None)
            self._terms[rank, name] = found
        return self._terms[rank, name]

    def _left_over(self, name: str) -> Tensor | None:
        previous = self.view.previous
        own = (previous.gradients if previous else self.view.left).get(name)
        if own is None:
            return None
        return (
            self.view.own(name, own.double())
            * self._clipping(self.view, name, 0)
            * self.view.division([name])
        )

    def is_silent(self, name: str) -> bool:
        terms = (term for rank in self._peers for term in self.terms(rank, name))
        return not (self.given(name).any() or any(t is not None and t.any() for t in terms))

    def expected(self, name: str, guess: Guess) -> tuple[Tensor, float]:
        """Return the gradient that `guess` predicts, and its rounding limit."""
        view, share = self.view, 1 / len(guess.ranks)
        every = (t for rank in guess.ranks for t in self.terms(rank, name)[guess.dropped :])
        terms = [term * share for term in every if term is not None]
        if guess.is_stale and (stale := self._left_over(name)) is not None:
            terms.append(stale)
        total = torch.stack(terms).sum(0) if terms else torch.zeros_like(self.given(name))
        types = {b.types.get(name, "") for b in view.passes}
        types |= {view.step.held[name].dtype, view.step.reduced_in}
        types.update(kind for edit in view.edits for kind in edit.types)
        bulk = max(sum(map(norm, terms)), math.sqrt(len(terms)) * norm(total))
        floor = max(LEAST_FLOOR, epsilon(*types) / 2) * bulk
        if "float16" in types and view.passes:
            tiny = _HALF_SUBNORMAL / view.scale_of(view.passes[-1])
            floor += tiny * math.sqrt(len(total) * (1 + len(terms)))
        for edit in view.edits:
            if edit.kind == "clip_value" and name in edit.names:
                total = total.clamp(-edit.threshold, edit.threshold)
        return total, MARGIN * floor

    def guesses(self) -> Iterator[Guess]:
        """Every guess at the sum, the most innocent first."""
        own, every = (self.view.rank,), tuple(self._peers)
        groups = dict.fromkeys([every, own] if self._is_known else [own, every])
        drops = range(len(self.view.passes) + 1)
        staleness = (False, True) if self.view.previous or self.view.left else (False,)
        for is_stale, dropped, ranks in itertools.product(staleness, drops, groups):
            yield Guess(ranks, dropped, is_stale)

    def explain(self, names: Sequence[str]) -> tuple[list[Fit], list[str]]:
        """The fits, the widest first, and the tensors that none explains."""
        fits: list[Fit] = []
        rest = list(names)
        while rest and len(fits) < _MOST_FITS:
            best = None
            for guess in self.guesses():
                fit = self._fit(guess, rest)
                if best is None or _worth(fit) > _worth(best):
                    best = fit
                if _worth(best) == (len(rest), True):
                    break
            if best is None or not best.names:
                break
            fits.append(best)
            rest = [name for name in rest if name not in best.names]
        return fits, rest

    def _fit(self, guess: Guess, names: Sequence[str]) -> Fit:
        rows = {name: (self.given(name), *self.expected(name, guess)) for name in names}
        factors = [
            float(given @ total) / norm(total) ** 2
            for given, total, limit in rows.values()
            if limit < norm(total) < math.inf and given.any() and torch.isfinite(given).all()
        ]
        fits = []
        for factor in (1.0, *([statistics.median_low(factors)] if factors else [])):
            agree = [
                name
                for name, (given, total, limit) in rows.items()
                if distance(given, factor * total) <= limit * abs(factor) < math.inf
            ]
            fits.append(Fit(guess, factor, tuple(agree)))
        return max(fits, key=_worth)

    def is_masked(self, name: str) -> bool:
        """Whether a gradient is the innocent sum with some elements zeroed, as by pruning."""
        given, (total, limit) = self.given(name), self.expected(name, next(self.guesses()))
        return bool(given.any()) and distance(given, total * (given != 0)) <= limit

    def nearest(self, names: Sequence[str]) -> Guess:
        """The guess nearest in direction, for gradients that the script edits in its own way."""

        def alignment(guess: Guess) -> float:
            pairs = ((self.given(name), self.expected(name, guess)[0]) for name in names)
            cosines = (float(a @ b) / (norm(a) * norm(b)) for a, b in pairs if a.any() and b.any())
            return round(sum(c for c in cosines if math.isfinite(c)) / len(names), 2)

        return max((guess for guess in self.guesses() if not guess.is_stale), key=alignment)

    def weights_of_passes(self, names: Sequence[str]) -> list[float] | None:
        """If the gradients are any other sum of the passes of all ranks, its coefficients."""
        guess, blocks, targets = Guess(tuple(self._peers)), [], []
        for name in names:
            given, limit = self.given(name), self.expected(name, guess)[1]
            terms = [term for rank in self._peers for term in self.terms(rank, name)]
            if terms and 0 < limit < math.inf and torch.isfinite(given).all():
                columns = [torch.zeros_like(given) if term is None else term for term in terms]
                blocks.append(torch.stack(columns, 1) / limit)
                targets.append(given / limit)
        if not blocks or sum(map(len, targets)) < 4 * blocks[0].shape[1]:
            return None
        mix, off = nearest_mix(torch.cat(targets), torch.cat(blocks))
        return (mix * len(self._peers)).tolist() if off <= math.sqrt(len(blocks)) else None


def _worth(fit: Fit) -> tuple[int, bool]:
    return len(fit.names), fit.factor == 1
