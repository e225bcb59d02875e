"""How far a script has come in its data and its schedules."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FetchedBatch:
    """A batch that a data loader gave, known by its indices, which no augmentation changes."""

    source: int
    """A number for its data set."""
    epoch: int
    place: int
    """How many batches came before it in that epoch."""
    rows: int
    digest: int
    is_shuffled: bool
    """Whether the loader's sampler says that it shuffles."""


@dataclass(frozen=True)
class Headway:
    """Where a script stands at a backward pass."""

    drawn: FetchedBatch | None = None
    """The last batch that a loader gave, if one did since the pass before."""
    schedules: tuple[int, ...] = ()
    """How often each of torch's schedulers has stepped, by its own count."""
