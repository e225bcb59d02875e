"""What one section of a file holds, measured against the live weights and their past."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from typing import Callable, Sequence, Tuple

from truestep.capture.saved.matching import Matcher, Pairing
from truestep.capture.saved.snapshots import Snapshots
from truestep.capture.saved.weights import Glimpse, Live, Words
from truestep.protocol.saved import Absent, SavedSection, Unlike

_NOW, _START = -1, -2
"""Beside the steps of snapshots, the moments whose values a tensor may have."""
_FAR, _OFF = 0.4, 0.02
"""Shares of a weight's norm, beyond what its own movement could explain."""
_ROAMS = 3
"""How much further than its net movement a weight may have strayed on the way."""
_RELATED = 0.5
"""The least cosine of a weight and what has been made from it."""
_FEW = 8
_MOST_KEYS = 1024
_Named = Tuple[Pairing, Live, Glimpse]


class SectionReading:
    """`merged` are the keys that adapters account for."""

    def __init__(
        self, pairings: Sequence[Pairing], matcher: Matcher, past: Snapshots, merged: set[str]
    ) -> None:
        self._matcher, self._past = matcher, past
        self._all = pairings
        self._pairings = [own for own in pairings if own.written.key not in merged]
        self._has_merged, self._is_reworked = bool(merged), False
        self._found: dict[str, list[tuple[str, float, str]]] = collections.defaultdict(list)
        self._distrust_names()
        self.held: dict[int, Live] = {
            id(tied.known): tied
            for own in pairings
            for live in (*own.equal, own.named)
            # A key that has another weight's values does not hold its own.
            if live and (live is not own.named or not _has_others(own))
            for tied in matcher.tied_to(live)
        }

    def _distrust_names(self) -> None:
        """Some tensor among features or statistics may well have a weight's name and shape."""
        votes = collections.Counter(own.anchor for own in self._all)
        floats = sum(own.written.tensor.is_floating_point() for own in self._all)
        proven = {own.anchor for own in self._all if own.named in own.equal}
        for own in self._all:
            if (anchor := own.anchor) and own.named not in own.equal:
                is_exact = not (anchor.words or anchor.prefix)
                is_many = 2 * votes[anchor] > floats and (votes[anchor] > 1 or is_exact)
                if not (is_many or (anchor in proven and (votes[anchor] > 2 or is_exact))):
                    own.named = own.anchor = None

    def section(self, name: str, steps: int) -> SavedSection:
        self._find_swaps()
        empty = [p for p in self._pairings if p.named and not p.written.tensor.numel()]
        for own in empty:
            if own.named and own.named.is_trained and own.named.part.total:
                self._add("empty", own)
        holds, taken_at = ("nothing", 0) if "empty" in self._found else self._holds()
        lacks: list[Absent] = []
        is_a_part = False
        if holds in ("trained", "snapshot", "frozen") and not self._is_reworked:
            lacks, is_a_part = self._lacks(steps)
        strange = (p.written.tensor for p in self._pairings if not (p.named or p.equal))
        return SavedSection(
            name,
            holds,
            compared=sum(bool((p.named or p.equal) and p.written.sampled) for p in self._all),
            held=tuple(live.known.name for live in self.held.values() if _counts(live)),
            oddities=tuple(
                Unlike(way, tuple(key for key, _, _ in own[:_MOST_KEYS]), *own[0][1:])
                for way, own in self._found.items()
            ),
            lacks=tuple(lacks),
            # Integers may pack two values in each byte.
            strange=sum(
                t.numel() * (t.is_floating_point() or 2 * t.element_size()) for t in strange
            ),
            is_a_part=is_a_part,
            taken_at=taken_at,
            was_evaluated=self._past.evaluated.get(taken_at, False),
        )

    def _add(self, way: str, own: Pairing, size: float = 0.0, other: str = "") -> None:
        self._found[way].append((own.written.key, size if math.isfinite(size) else 0.0, other))

    def _find_swaps(self) -> None:
        """Weights that have changed places. Layers that are numbered anew leave some out."""
        moved = [own for own in self._pairings if _has_others(own)]
        keys = {id(own.named): own.written.key for own in moved}
        sources = [next((id(e) for e in own.equal if id(e) in keys), None) for own in moved]
        if set(sources) == set(keys):
            for own, source in zip(moved, sources):
                self._add("swapped", own, other=keys[source or 0])

    def _holds(self) -> tuple[str, int]:
        """Find the one moment or model that explains every trained weight, if there is one."""
        named = [
            (own, own.named, own.written.sampled)
            for own in self._pairings
            if own.named and own.written.sampled and not _has_others(own)
        ]
        moments = {own: _moments(live, saved) for own, live, saved in named if live.is_trained}
        equal = [live for own in self._pairings for live in own.equal if not live.is_buffer]
        is_average = any(_is_averaged(live) for live in equal)
        common = set.intersection(*moments.values()) if moments else {_NOW}
        if _NOW in common:
            is_trained = self._has_merged or bool(moments) or any(e.is_trained for e in equal)
            if is_trained:
                self._look_at_untrained(named)
                return "trained", 0
            return "average" if is_average else "frozen" if equal else "other", 0
        if _START in common:
            return "initial", 0
        weights = [each for each in named if each[0] in moments]
        unlike = [each for each in weights if _NOW not in moments[each[0]]]
        if is_average and all(own.equal for own, _, _ in unlike):
            return "average", 0
        if common:
            return "snapshot", max(common)
        sharp = sum(_is_sharp(live, moments[own]) for own, live, _ in weights)
        if not sharp and all(map(self._is_of_a_twin, unlike)):
            is_still = all(any(e.known.start for e in own.equal) for own, _, _ in unlike)
            return "untrained" if is_still or _most(unlike, _is_unrelated) else "near", 0
        if all(moments.values()):
            for own, _, _ in unlike:
                self._add("older", own)
            return "unlike", 0
        return self._measure([each for each in unlike if not moments[each[0]]], sharp), 0

    def _is_of_a_twin(self, each: _Named) -> bool:
        own, live, saved = each
        return bool(own.equal) or self._past.is_untrained(live, saved.thumb())

    def _measure(self, unknown: Sequence[_Named], sharp: int) -> str:
        """The tensors that no moment explains, beside so many that are the present ones."""
        is_present, rest = sharp >= len(unknown), []
        for each in unknown:
            own, live, saved = each
            if way := _damage(live, saved):
                self._add(way, own)
            elif not self._is_of_a_twin(each):
                rest.append(each)
            # A copy of the model may have been fused or pruned for the export.
            elif own.written.tensor.ndim > 1 and _is_unrelated(live, saved):
                self._add("off", own, _error(live, saved))
            else:
                self._is_reworked = True
        if is_present:
            for own, live, saved in rest:
                way = "far" if _is_beyond(live, saved, _FAR / 4) else "off"
                self._add(way, own, _error(live, saved))
            return "trained"
        for way, share in (("far", _FAR), ("off", _OFF)):
            is_beyond = functools.partial(_is_beyond, share=share)
            if rest and not self._found and _most(rest, is_beyond):
                for own, live, saved in rest:
                    if is_beyond(live, saved):
                        self._add(way, own, _error(live, saved))
        return "unlike" if self._found else "near"

    def _look_at_untrained(self, named: Sequence[_Named]) -> None:
        """The frozen weights and the buffers that go with the trained weights."""
        for own, live, saved in named:
            if live.is_trained or live in own.equal:
                continue
            if live.is_buffer and saved.equals(live.known.start):
                self._add("initial_buffers", own)
            elif not own.equal and (way := _damage(live, saved)):
                self._add(way, own)

    def _lacks(self, steps: int) -> tuple[list[Absent], bool]:
        """What is trained under the module that the keys start from, and is not there."""
        placed = [p.named or p.equal[0] for p in self._all if p.named or p.equal]
        if not placed or any(_is_averaged(live) for p in self._pairings for live in p.equal[:1]):
            return [], False
        root = collections.Counter(live.root for live in placed).most_common(1)[0][0]
        above = _common([live.words[:-1] for live in placed if live.root == root])
        anchors = [p.anchor.words for p in self._all if p.anchor and p.anchor.root == root]
        scope = _common([above, *anchors])
        modules = {live.words[:-1] for live in self.held.values() if live.is_trained}
        lacks, is_a_part = {}, True
        for live in self._matcher.live:
            if id(live.known) in self.held or not live.is_under(root, scope):
                continue
            is_a_part &= not live.is_under(root, above)
            is_due = live.words[:-1] in modules if live.is_buffer else live.is_trained
            if is_due and live.known.start and live.has_moved:
                name, was_held = live.known.name, live.known.was_held(steps)
                lacks[name] = Absent(name, live.part.total, was_held, live.is_buffer)
        return list(lacks.values()), is_a_part


def _counts(live: Live) -> bool:
    return live.is_trained or live.is_buffer


def _common(paths: list[Words]) -> Words:
    shared = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*paths))
    return tuple(words[0] for words in shared)


def _has_others(own: Pairing) -> bool:
    """Whether a key has the values of another of its model's trained weights."""
    if own.named is None or own.named in own.equal:
        return False
    return any(live.is_trained for live in own.equal)


def _is_averaged(live: Live) -> bool:
    """No optimizer holds it, and yet it has moved."""
    return not (live.is_trained or live.is_buffer) and bool(live.known.start) and live.has_moved


def _moments(live: Live, saved: Glimpse) -> set[int]:
    thumb = saved.thumb()
    found = {steps for steps, old in live.known.earlier.items() if thumb.equals(old)}
    present = {_NOW: live.now, _START: live.known.start}
    return found | {moment for moment, values in present.items() if saved.equals(values)}


def _is_sharp(live: Live, moments: set[int]) -> bool:
    """It is the present value of a weight that is still moving."""
    return (
        _NOW in moments
        and _START not in moments
        and (live.tensor.requires_grad or live.holder is not live.tensor or not live.part.is_whole)
    )


def _damage(live: Live, saved: Glimpse) -> str:
    ours, theirs = saved.beside(live.now)
    if bool((theirs.isfinite() & ~ours.isfinite()).any()):
        return "not_finite"
    began = live.known.start or live.now
    return "zeros" if theirs.any() and began.values.any() and not ours.any() else ""


def _error(live: Live, saved: Glimpse) -> float:
    return saved.distance(live.now) / (float(live.now.values.double().norm()) or 1.0)


def _is_beyond(live: Live, saved: Glimpse, share: float) -> bool:
    if live.known.start is None or len(saved.beside(live.now)[0]) < _FEW:
        return False
    size = float(live.now.values.double().norm())
    return saved.distance(live.now) > _ROAMS * live.now.distance(live.known.start) + share * size


def _is_unrelated(live: Live, saved: Glimpse) -> bool:
    ours, theirs = (own.double() for own in saved.beside(live.now))
    is_alike = ours @ theirs > _RELATED * ours.norm() * theirs.norm()
    return not is_alike and _is_beyond(live, saved, _FAR)


def _most(tensors: Sequence[_Named], test: Callable[[Live, Glimpse], bool]) -> bool:
    """It goes by the matrices, since norms and biases begin alike in every model."""
    matrices = [each for each in tensors if each[0].written.tensor.ndim > 1] or tensors
    return 2 * sum(test(live, saved) for _, live, saved in matrices) > len(matrices)
