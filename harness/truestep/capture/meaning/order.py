"""Which indices a script's data loaders draw, and how far its schedulers have counted."""

from __future__ import annotations

import collections
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable

from torch.utils import data

from truestep.protocol.order import FetchedBatch, Headway

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class _Epoch:
    indices: object
    """The sampler's iterator. A loader with lasting workers keeps its own, and renews this."""
    number: int
    source: int
    is_shuffled: bool
    given: int = 0
    waiting: collections.deque[tuple[int, ...]] = field(default_factory=collections.deque)
    """Workers are handed indices well before the script gets their batch."""


class Order:
    def __init__(self) -> None:
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._sources: list[Callable[[], object]] = []
        self._schedules: list[weakref.ref[Any]] = []
        self.last: FetchedBatch | None = None

    def note_indices(self, batches: Any, indices: Any) -> None:
        """A loader's iterator has taken these from its sampler."""
        own = tuple(indices) if isinstance(indices, (list, tuple)) else (indices,)
        epoch = self._epochs.get(batches)
        if epoch is None or epoch.indices is not batches._sampler_iter:
            source, is_shuffled = self._source(batches._dataset), _shuffles(batches._index_sampler)
            epoch = _Epoch(batches._sampler_iter, next(self._numbers), source, is_shuffled)
            self._epochs[batches] = epoch
        # A stream has no indices.
        epoch.waiting.append(own if all(type(index) is int for index in own) else ())

    def note_fetch(self, batches: Any) -> None:
        """The script has asked a loader's iterator for a batch, and got one unless it is over."""
        self.last, epoch = None, self._epochs.get(batches)
        if epoch and epoch.waiting:
            if own := epoch.waiting.popleft():
                where = epoch.source, epoch.number, epoch.given
                self.last = FetchedBatch(*where, len(set(own)), hash(own), epoch.is_shuffled)
            epoch.given += 1

    def note_schedule(self, schedule: object) -> None:
        self._schedules = [own for own in self._schedules if own()] + [weakref.ref(schedule)]

    def take(self) -> Headway:
        drawn, self.last = self.last, None
        counts = (getattr(own(), "last_epoch", None) for own in self._schedules)
        return Headway(drawn, tuple(count for count in counts if isinstance(count, int)))

    def _source(self, rows: object) -> int:
        known = next((n for n, own in enumerate(self._sources) if own() is rows), None)
        if known is not None:
            return known
        try:
            self._sources.append(weakref.ref(rows))
        except TypeError:  # a plain list, which must not be kept alive
            return -id(rows)
        return len(self._sources) - 1


def _shuffles(sampler: object, depth: int = 4) -> bool:
    """Whether a sampler, or one that it wraps, means to give another order in each epoch."""
    own = getattr(sampler, "__dict__", {})
    if isinstance(sampler, _RANDOM) or own.get("shuffle") is True:
        return True
    inner = (own[name] for name in ("batch_sampler", "sampler") if name in own)
    return depth > 0 and any(_shuffles(each, depth - 1) for each in inner)
