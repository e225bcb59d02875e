"""Choosing the steps to look at. The first rank chooses, and tells the others through a file.

A collective would change the job, and would hang if a rank never came. So a look is announced a few
steps ahead, and a rank that hears of it too late only misses it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import os
import time

from truestep.codec import decode, encode
from truestep.protocol.channel import Channel
from truestep.protocol.guarded import MOST_WAITING, Judged
from truestep.watch.inside.guard.budget import Budget
from truestep.watch.inside.guard.journal import LookJournal
from truestep.watch.writes.saves import END

_NEWS_SECONDS = 0.5
_CHOICE_SECONDS = 0.05
_SILENT_SECONDS = 120
_POLL_SHARE = 0.003
"""The share of the job's time that listening for the first rank may take."""


@dataclasses.dataclass(frozen=True)
class LookPlan:
    after: int
    """The number of steps after which the look begins."""
    turn: int
    reasons: tuple[str, ...]


class Plans:
    def __init__(self, journal: LookJournal, budget: Budget) -> None:
        self._journal, self._budget = journal, budget
        self._root = Channel(journal.root)
        self._plan: LookPlan | None = None
        self._turn = self._doubts = 0
        self._reasons: set[str] = set()
        self._next_news = self._next_poll = self._poll_seconds = self._next_choice = 0.0
        self._beat: object = None
        self._heard = time.monotonic()
        self._job: Channel | None = None
        self.is_alone = self.is_asked_to_stop = False
        """Whether guard has gone, and whether it wants the job ended."""

    def is_due(self, signs: set[str], now: float) -> LookPlan | None:
        """The look to begin now, if any. It takes the `signs` away."""
        journal = self._journal
        if signs:
            self._next_choice = self._next_choice if signs <= self._reasons else 0.0
            self._reasons |= signs
            signs.clear()
        with contextlib.suppress(OSError, ValueError):
            if journal.ranks > 1 and now >= self._next_poll:
                self._listen_to_the_ranks(now)
        if self._plan and self._plan.after < journal.steps:
            self._plan = None
        if not (journal.rank or self._plan) and now >= self._next_choice:
            self._choose(now)
        plan = self._plan
        if plan is None or plan.after > journal.steps:
            return None
        self._plan, self._turn = None, plan.turn
        self._reasons -= set(plan.reasons)
        return plan

    def _choose(self, now: float) -> None:
        journal, budget = self._journal, self._budget
        self._next_choice = now + _CHOICE_SECONDS
        if not budget.allows(now, self._reasons) or journal.waiting() >= MOST_WAITING:
            return
        budget.note_reasons(self._reasons)
        ahead = 0
        if journal.ranks > 1:
            ahead = 2 + math.floor(2 * self._poll_seconds / (budget.step_seconds or math.inf))
        reasons = tuple(sorted(self._reasons)) or ("turn",)
        self._plan = LookPlan(journal.steps + ahead, self._turn + 1, reasons)
        with contextlib.suppress(OSError):
            if ahead:
                self._of_the_job().put("plan", encode(self._plan))

    def _of_the_job(self) -> Channel:
        if self._job is None:
            process = self._journal.process()
            key = hashlib.sha256(f"{process.launch} {process.ranks}".encode()).hexdigest()[:16]
            (folder := self._root.folder / f"plans.{key}").mkdir(exist_ok=True)
            self._job = Channel(folder)
        return self._job

    def _listen_to_the_ranks(self, now: float) -> None:
        job, began = self._of_the_job(), time.thread_time()
        names = job.names()
        if not self._journal.rank:
            for name in (name for name in names if name.startswith("wish.")):
                self._reasons.add(name[len("wish.") :])
                job.drop(name)
        else:
            if "plan" in names and (plan := decode(LookPlan, job.get("plan"))).turn != self._turn:
                self._plan = plan
            # The first rank sees the other signs by itself.
            for reason in self._reasons & {"spike", "modes", "weights", "order", "recompile"}:
                job.claim(f"wish.{reason}")
            self._reasons.clear()
        seconds = min(time.monotonic() - now, 4 * (time.thread_time() - began))
        self._poll_seconds = min(seconds / _POLL_SHARE, _NEWS_SECONDS)
        self._next_poll = now + self._poll_seconds

    def listen_to_guard(self, now: float) -> None:
        """Call it at every step. It reads a few small files, and only now and then."""
        if now < self._next_news:
            return
        self._next_news, journal = now + _NEWS_SECONDS, self._journal
        journal.write_pulse(self._budget.spent(now))
        try:
            if (beat := self._root.get("heartbeat")) != self._beat:
                self._beat, self._heard = beat, now
        except FileNotFoundError:
            self._heard = -math.inf
        except (OSError, ValueError):
            pass
        self.is_alone = now - self._heard > _SILENT_SECONDS and not journal.is_stuck
        self.is_asked_to_stop = os.path.exists(journal.root / END)
        with contextlib.suppress(OSError, ValueError):
            if not journal.rank:
                self._budget.note_judged(
                    judged := decode(Judged, Channel(journal.home).get("judged"))
                )
                if judged.doubts > self._doubts:
                    self._doubts = judged.doubts
                    self._reasons.add("doubt")
