"""Which live weight each saved tensor stands for, by its name and by its values."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from truestep.capture.saved.contents import Written
from truestep.capture.saved.weights import Glimpse, Live, Words

_MOST_NAMESAKES = 16
_GLANCE = 16


class Anchor(NamedTuple):
    """Keys that begin with `prefix` name what lies under the module `words` of a root."""

    root: str
    words: Words
    prefix: Words


@dataclass(eq=False)
class Pairing:
    written: Written
    named: Live | None = None
    """What its key names. Of twins, that is the trained one."""
    anchor: Anchor | None = None
    equal: list[Live] = field(default_factory=list)
    """The live tensors whose values it has."""


class Matcher:
    def __init__(self, live: Sequence[Live]) -> None:
        self.live = live
        self._by_ending: dict[Words, list[tuple[Live, Words]]] = collections.defaultdict(list)
        self._by_size: dict[int, list[Live]] = collections.defaultdict(list)
        self._by_memory: dict[object, list[Live]] = collections.defaultdict(list)
        self._thumbs: dict[int, tuple[Tensor, Tensor]] = {}
        for own in sorted(live, key=lambda own: not own.is_trained):
            self._by_size[own.part.total].append(own)
            self._by_memory[own.memory].append(own)
            for words in dict.fromkeys((own.words, own.chosen)):
                for cut in range(len(words)):
                    self._by_ending[words[cut:]].append((own, words[:cut]))

    def pair(self, tensors: Sequence[Written]) -> list[Pairing]:
        """A short key may name many weights, so the reading that suits most keys is taken."""
        pairings = [Pairing(each) for each in tensors]
        options = [self._options(own) for own in pairings]
        votes: collections.Counter[Anchor] = collections.Counter()
        errors: dict[Anchor, float] = collections.defaultdict(float)
        trained = {anchor for own in options for live, anchor in own if live.is_trained}
        for pairing, own in zip(pairings, options):
            votes.update({anchor for _, anchor in own})
            for live, anchor in own if len(own) > 1 else ():
                if live not in pairing.equal and (sampled := pairing.written.sampled):
                    errors[anchor] += sampled.distance(live.now)

        def merit(option: tuple[Live, Anchor]) -> tuple[float, ...]:
            anchor = option[1]
            return votes[anchor], anchor in trained, -errors[anchor], -len(anchor.words)

        for pairing, own in zip(pairings, options):
            if own:
                pairing.named, pairing.anchor = max(own, key=merit)
        return pairings

    def _options(self, pairing: Pairing) -> list[tuple[Live, Anchor]]:
        """What a key may name. On the way, it finds the tensors that are equal."""
        written, elements = pairing.written, pairing.written.tensor.numel()
        if elements and elements not in self._by_size:
            return []
        options = self._namesakes(written)
        is_vague = len(options) > _MOST_NAMESAKES
        if sampled := written.sampled:
            pairing.equal = [o for o, _ in ([] if is_vague else options) if sampled.equals(o.now)]
            if not any(live.is_trained for live in pairing.equal):
                pairing.equal += self.alike(sampled, elements)
        return [own for own in options if not is_vague or own[0] in pairing.equal]

    def _namesakes(self, written: Written) -> list[tuple[Live, Anchor]]:
        """The tensors of its shape whose paths have the longest ending in common with its key."""
        words, shape = written.words, written.tensor.shape
        for cut in range(len(words)):
            found = [
                (live, Anchor(live.root, before, words[:cut]))
                for live, before in self._by_ending.get(words[cut:], ())
                # One word in common says nothing, unless it is all of the key or all of the path.
                if len(words) - cut > 1 or not cut or not before
                if live.fits(shape) or not (written.tensor.numel() or cut)
            ]
            if found:
                return found
        return []

    def tied_to(self, live: Live) -> list[Live]:
        """The tensor under each of its names."""
        return self._by_memory[live.memory]

    def alike(self, sampled: Glimpse, elements: int) -> list[Live]:
        """The live tensors with these values, whatever their names."""
        if not (group := self._by_size.get(elements)) or sampled.is_constant:
            return []
        thumb = sampled.thumb(_GLANCE)
        if elements not in self._thumbs:
            thumbs = [own.now.thumb(_GLANCE) for own in group]
            whole = torch.ones(len(thumb.values), dtype=torch.bool)
            self._thumbs[elements] = (
                torch.stack([own.values.double() for own in thumbs]),
                torch.stack([whole if own.owned is None else own.owned for own in thumbs]),
            )
        values, owned = self._thumbs[elements]
        owned = owned if thumb.owned is None else owned & thumb.owned
        # Loosely at first, since either side may be a cast of the other.
        close = torch.isclose(values, thumb.values.double(), 2**-7, 2**-23) | ~owned
        rows = (group[row] for row in close.all(1).nonzero().flatten().tolist())
        return [own for own in rows if sampled.equals(own.now) and not own.now.is_constant]
