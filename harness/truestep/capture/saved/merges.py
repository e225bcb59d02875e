"""Whether an export has the trained adapters merged into its matrices: W + s·BA."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from truestep.capture.saved.adapters import Adapter, Adapters
from truestep.capture.saved.contents import Written
from truestep.capture.saved.matching import Pairing
from truestep.capture.saved.weights import Remembered, Words
from truestep.protocol.saved import Absent, Unlike

_SPACINGS = 2
"""The rounding of a merge, in the coarsest type's spacings."""


class Merges:
    """`drops_tied` says that a tied matrix without a key of its own gets its twin's on loading."""

    def __init__(self, adapters: Adapters, pairings: Sequence[Pairing], drops_tied: bool) -> None:
        self._adapters, self._pairings, self._drops_tied = adapters, pairings, drops_tied
        matrices = (own.written for own in pairings if own.written.tensor.ndim == 2)
        self._matrices = {own.words[:-1]: own for own in matrices}
        self.keys: set[str] = set()
        """Those of the matrices that have an adapter in them, rightly or not."""
        self.held: list[Remembered] = []
        self.lacks: list[Absent] = []
        self.oddities: list[Unlike] = []

    def read(self, steps: int, is_export: bool) -> None:
        """`is_export` says that a config beside the file describes a model without adapters."""
        there = {id(live.known) for p in self._pairings for live in (*p.equal, p.named) if live}
        keys = {id(live.known): own.written.key for own in self._pairings for live in own.equal}
        for adapter in self._adapters:
            own = self._matrix_at(adapter.words)
            if all(id(factor) in there for factor in adapter.factors):
                if is_export and (key := keys.get(id(adapter.base))):
                    self.oddities.append(Unlike("beside_factors" if own else "unmerged", (key,)))
            elif not adapter.base.is_trained:
                tied = map(self._matrix_at, adapter.tied if self._drops_tied else ())
                if own := own or next(filter(None, tied), None):
                    self._read_one(adapter, own, steps)

    def _matrix_at(self, words: Words) -> Written | None:
        """That of the module at this path, in a file whose keys may start further down."""
        words = adapter.words if (adapter := self._adapters.at(words)) else words
        endings = (words[cut:] for cut in range(len(words) or 1))
        return next((self._matrices[own] for own in endings if own in self._matrices), None)

    def _read_one(self, adapter: Adapter, written: Written, steps: int) -> None:
        if written.tensor.shape != adapter.shape:
            return
        adapter.measure()
        saved, start = written.sampled, adapter.base.start
        if not (saved and start and adapter.products and saved.owned is start.owned is None):
            return
        change = saved.values.double() - start.values.double()
        coarsest = max(torch.finfo(own.values.dtype).eps for own in (saved, start))
        noise = _SPACINGS * (coarsest * _norm(saved.values) + adapter.epsilon * _norm(change))
        fits = [(own, _factor(change, own)) for own in adapter.products]
        product, factor = min(fits, key=lambda fit: _norm(change - fit[1] * fit[0]))
        if saved.equals(start) and _norm(product * (adapter.scale or 1)) > noise:
            for own in adapter.factors:
                self.lacks.append(Absent(own.name, adapter.elements // 2, own.was_held(steps)))
            return
        self.keys.add(written.key)
        self.held += adapter.factors
        rest = change - product * (factor if adapter.scale is None else adapter.scale)
        if _norm(rest) <= noise:
            wronged = [w for w in adapter.tied if self._is_wronged(w, written, change, noise)]
        elif adapter.scale and _norm(change - factor * product) <= noise:
            self.oddities.append(Unlike("other_scale", (written.key,), factor / adapter.scale))
            return
        else:  # another form of adapter, unless the rest is the adapter of a tied module
            wronged = [words for words in adapter.tied if self._is_own(words, rest, noise)]
        for words in wronged:
            other = adapter.words if self._matrix_at(words) is written else words
            other = theirs.words if (theirs := self._adapters.at(other)) else other
            self.oddities.append(Unlike("tied_merge", (written.key,), other=".".join(other)))

    def _is_wronged(self, words: Words, written: Written, change: Tensor, noise: float) -> bool:
        """Whether a tied module gets this matrix too, though it was trained with another."""
        if (own := self._matrix_at(words)) is None:
            is_shared = self._drops_tied
        else:
            is_shared = own.sampled is not None and own.sampled.equals(written.sampled)
        return is_shared and not self._is_own(words, change, noise)

    def _is_own(self, words: Words, change: Tensor, noise: float) -> bool:
        """Whether this is the change that the module was trained with."""
        if (adapter := self._adapters.at(words)) is None:
            return _norm(change) <= noise
        adapter.measure()
        scaled = (own * (adapter.scale or _factor(change, own)) for own in adapter.products)
        return any(_norm(change - own) <= noise for own in scaled)


def _norm(values: Tensor) -> float:
    return float(values.double().norm())


def _factor(change: Tensor, product: Tensor) -> float:
    return float(change @ product) / (float(product @ product) or 1.0)
