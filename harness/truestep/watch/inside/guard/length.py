"""Deciding when a look has seen enough steps."""

from __future__ import annotations

from truestep.capture.script.journal import Journal
from truestep.protocol.observed import OptimizerCall
from truestep.protocol.watched import MOST_PASSES
from truestep.watch.inside.ending import Ending, is_an_update

_LATER_STEPS = 2
_MOST_MORE = 8
"""Further steps for which a look goes on, if some are skipped or an optimizer has yet to step."""


class LookLength(Ending):
    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self.is_done, self._is_first, self._steps = True, True, 0

    def begin(self, is_first: bool) -> None:
        self.is_done, self._is_first, self._steps = False, is_first, 0
        self._passes_at_step = self._journal.passes
        self._updates.clear()

    def count(self, step: OptimizerCall | None) -> None:
        journal = self._journal
        self._steps, self._passes_at_step = self._steps + 1, journal.passes
        if step is None or (is_an_update(step) and not step.is_partly_seen):
            self._updates[frozenset(step.held if step else ())] += 1
        wanted = journal.settings.steps if self._is_first else _LATER_STEPS
        has_them = max(self._updates.values(), default=0) >= wanted
        is_waiting = self._is_first and journal.idle_optimizers
        most = wanted * max(1, len(self._updates)) + _MOST_MORE // (1 if self._is_first else 2)
        self.is_done |= (has_them and not is_waiting) or self._steps >= most

    @property
    def has_enough(self) -> bool:
        return self.is_done or self._journal.passes - self._passes_at_step >= MOST_PASSES

    @property
    def is_overdue(self) -> bool:
        return False

    def listen(self) -> None:
        """A guarded job goes on by itself, whatever becomes of guard."""
