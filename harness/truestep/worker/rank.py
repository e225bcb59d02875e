"""One process of a worker."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from typing import Iterator

from truestep.protocol.channel import Channel


@dataclass
class Rank:
    """This process, as the first argument of every request's handler."""

    channel: Channel
    rank: int
    ranks: int
    threads: int
    """This process's share of the cores."""
    compile_seconds: float = 0.0
    activities: list[str] = field(default_factory=list)
    """What this process has said that it is doing, the latest last."""

    @contextlib.contextmanager
    def doing(self, what: str) -> Iterator[None]:
        self.activities.append(what)
        try:
            yield
        finally:
            self.activities.pop()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        marker, began = f"compiling.{self.rank}", time.monotonic()
        self.channel.put(marker, None)
        try:
            yield
        finally:
            self.compile_seconds += time.monotonic() - began
            self.channel.drop(marker)
