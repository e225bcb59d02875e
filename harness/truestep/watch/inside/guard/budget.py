"""Deciding when a look can be afforded, from what the looks so far have cost."""

from __future__ import annotations

import collections
import statistics
from typing import Collection

from truestep.protocol.guarded import Judged

_FOR_LOOKS = 0.7
"""The share of the budget that looks may take. The rest is for the counters, and for a last look
that is not earned yet."""
_FIRST_GUESS = 0.1
_MOST_OWED, _MOST_SAVED = 4, 2
"""In looks, how far a job may run into debt for something new, and how much it may put by."""
_URGENT = {
    **dict.fromkeys(("evaluation", "save", "load", "epoch", "shape", "rate"), 1),
    **dict.fromkeys(("recompile", "spike"), 2),
    **dict.fromkeys(("order", "modes", "weights"), 4),
    "doubt": 16,
}
"""How often each reason gets a look before the budget has been earned."""
_STEPS_TO_KNOW, _LOOKS_TO_KNOW = 3, 5
_RESERVE = 0.5
"""In looks, what is kept back for a look with a reason."""


class Budget:
    """Time is the caller's, in seconds. The first look is not charged."""

    def __init__(self, share: float) -> None:
        self._share, self._credit, self._spent = share * _FOR_LOOKS, 0.0, 0.0
        self._began: float | None = None
        self._earned_at = 0.0
        self._steps: collections.deque[float] = collections.deque(maxlen=15)
        self._costs: collections.deque[float] = collections.deque(maxlen=_LOOKS_TO_KNOW)
        self._unpaid: list[tuple[float, int]] = []
        """The seconds and the steps of looks, until it is known what a plain step takes."""
        self._judged, self._judging = Judged(), 0.0
        self._urgent = collections.Counter(_URGENT)

    def begin(self, now: float) -> None:
        self._began = self._earned_at = now

    @property
    def step_seconds(self) -> float:
        return statistics.median(self._steps) if self._steps else 0.0

    def note_plain_step(self, seconds: float) -> None:
        self._steps.append(seconds)
        while self._unpaid and len(self._steps) >= _STEPS_TO_KNOW:
            whole, steps = self._unpaid.pop(0)
            cost = max(0.0, whole - steps * self.step_seconds)
            # A look may hold a save or a recompile, which is the job's own time.
            cost = min(cost, 3 * max(self._costs, default=cost) + _FIRST_GUESS)
            self._costs.append(cost)
            self.charge(cost)

    def note_look(self, seconds: float, steps: int) -> None:
        self._unpaid = [*self._unpaid[-_MOST_OWED:], (seconds, steps)]

    def note_judged(self, judged: Judged) -> None:
        seconds, looks = judged.seconds - self._judged.seconds, judged.looks - self._judged.looks
        self._judged = judged
        self._judging = seconds / looks if looks else self._judging
        self.charge(seconds)

    def charge(self, seconds: float) -> None:
        self._credit, self._spent = self._credit - seconds, self._spent + seconds

    def spent(self, now: float) -> float:
        return self._spent / (now - self._began) if self._began and now > self._began else 0.0

    def _left(self, now: float) -> float:
        """The credit in looks."""
        cost = (statistics.median(self._costs) if self._costs else _FIRST_GUESS) + self._judging
        self._credit += (now - self._earned_at) * self._share
        self._credit, self._earned_at = min(self._credit, _MOST_SAVED * cost), now
        return self._credit / max(cost, 1e-3) - len(self._unpaid)

    def is_in_debt(self, now: float) -> bool:
        return self._left(now) < 0

    def allows(self, now: float, reasons: Collection[str]) -> bool:
        """Whether to look now. With a reason that is sooner, so there is always room for one."""
        left = self._left(now)
        if any(self._urgent[reason] > 0 for reason in reasons):
            return left > -_MOST_OWED
        # Put by all at once, the reserve would leave one long stretch without a look.
        reserve = _RESERVE * (len(self._costs) or _LOOKS_TO_KNOW) / _LOOKS_TO_KNOW
        return left >= (0 if reasons else reserve)

    def note_reasons(self, reasons: Collection[str]) -> None:
        self._urgent.subtract(list(reasons))
