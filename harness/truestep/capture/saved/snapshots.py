"""A few values of the trained weights, from the steps at which a script may have copied them."""

from __future__ import annotations

import collections
import time
from typing import Sequence

from truestep.capture.saved.weights import Glimpse, Live, Words

_FIRST, _LAST, _UNTRAINED = 4, 12, 4
_FREE = 16
_SHARE = 0.002
"""After the free ones, snapshots may take this share of the time. One that is missed costs only
the step's number: its weights are then found to be near the trained ones."""


class Snapshots:
    def __init__(self) -> None:
        self.evaluated: dict[int, bool] = {}
        """For each step that is kept, whether a model was evaluated in it."""
        self.untrained: collections.deque[dict[Words, Glimpse]] = collections.deque(
            maxlen=_UNTRAINED
        )
        """Models that were built late and never trained, which may be gone before the save."""
        self._last: tuple[int, list[Live]] = -1, []
        self._taken, self._next = 0, 0.0

    @property
    def is_due(self) -> bool:
        return self._taken < _FREE or time.monotonic() > self._next

    def charge(self, began: float) -> None:
        self._taken += 1
        self._next = began + (time.monotonic() - began) / _SHARE

    def take(self, steps: int, live: Sequence[Live], was_evaluated: bool) -> None:
        self.evaluated[steps] = was_evaluated
        if len(self.evaluated) > _FIRST + _LAST:
            del self.evaluated[list(self.evaluated)[_FIRST]]
        roots = {own.root for own in live if own.is_trained}
        kept = (own for own in live if own.root in roots and (own.is_trained or own.is_buffer))
        self._last = steps, [own.remains() for own in kept]
        for own in live:
            if own.is_trained:
                olds = {at: old for at, old in own.known.earlier.items() if at in self.evaluated}
                own.known.earlier = {**olds, steps: own.now.thumb()}

    def gone(self, steps: int, live: Sequence[Live]) -> list[Live]:
        """The models that gave their state in this step, and that the script has since dropped."""
        roots = {own.root for own in live}
        is_lost = self._last[0] == steps and not any(own.is_trained for own in live)
        return [own for own in self._last[1] if own.root not in roots] if is_lost else []

    def take_untrained(self, live: Sequence[Live]) -> None:
        self.untrained.append({own.words: own.now.thumb() for own in live if not own.is_buffer})

    def is_untrained(self, live: Live, thumb: Glimpse) -> bool:
        return any(thumb.equals(own.get(live.words)) for own in list(self.untrained))
