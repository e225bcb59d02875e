"""Which live weight each saved tensor stands for, by its name and by its values."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from truestep.capture.saved.contents import Written
from truestep.capture.saved.weights import Live, Sampled, Words

_MOST_NAMESAKES = 16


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
        self._thumbs: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        for own in sorted(live, key=lambda own: not own.is_trained):
            self._by_size[own.part.total].append(own)
            for words in dict.fromkeys((own.words, own.chosen)):
                for cut in range(len(words)):
                    self._by_ending[words[cut:]].append((own, words[:cut]))

    def pair(self, tensors: Sequence[Written]) -> list[Pairing]:
        """A short key may name many weights, so the reading that suits most keys is taken."""
        options = [self._namesakes(each) for each in tensors]
        pairings = [Pairing(each) for each in tensors]
        votes: collections.Counter[Anchor] = collections.Counter()
        proofs: collections.Counter[Anchor] = collections.Counter()
        for pairing, own in zip(pairings, options):
            votes.update({anchor for _, anchor in own})
            if (sampled := pairing.written.sampled) is not None:
                pairing.equal = [live for live, _ in own if sampled.equals(live.now)]
                proofs.update({anchor for live, anchor in own if live in pairing.equal})
                if not any(live.is_trained for live in pairing.equal):
                    pairing.equal += self.alike(sampled, pairing.written.tensor.numel())
        trained = {anchor for own in options for live, anchor in own if live.is_trained}
        for pairing, own in zip(pairings, options):
            if own:
                pairing.named, pairing.anchor = max(
                    own, key=lambda o: (votes[o[1]], o[1] in trained, proofs[o[1]], -len(o[1][1]))
                )
        return pairings

    def _namesakes(self, written: Written) -> list[tuple[Live, Anchor]]:
        words, shape = written.words, written.tensor.shape
        for cut in range(len(words)):
            found = []
            for live, before in self._by_ending.get(words[cut:], ()):
                # One word in common says nothing, unless it is all of the key or all of the path.
                is_telling = len(words) - cut > 1 or not cut or not before
                if is_telling and (live.fits(shape) or not (written.tensor.numel() or cut)):
                    found.append((live, Anchor(live.root, before, words[:cut])))
                    if len(found) == _MOST_NAMESAKES:
                        break
            if found:
                return found
        return []

    def alike(self, sampled: Sampled, elements: int) -> list[Live]:
        """The live tensors with these values, whatever their names."""
        if not (group := self._by_size.get(elements)) or sampled.is_constant:
            return []
        thumb = sampled.thumb()
        if (key := (elements, thumb.values.dtype)) not in self._thumbs:
            thumbs = [own.now.thumb() for own in group]
            whole = torch.ones(len(thumb.values), dtype=torch.bool)
            self._thumbs[key] = (
                torch.stack([own.values.double() for own in thumbs]),
                torch.stack([whole if own.owned is None else own.owned for own in thumbs]),
            )
        values, owned = self._thumbs[key]
        owned = owned if thumb.owned is None else owned & thumb.owned
        # Loosely at first, since either side may be a cast of the other.
        close = torch.isclose(values, thumb.values.double(), 2**-7, 2**-23) | ~owned
        rows = (group[row] for row in close.all(1).nonzero().flatten().tolist())
        return [own for own in rows if sampled.equals(own.now) and not own.now.is_constant]
