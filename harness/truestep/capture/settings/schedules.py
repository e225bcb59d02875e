"""A script's schedules: whose they are, and when they are stepped."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Container, Iterable

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture import lines
from truestep.capture.script.journal import Journal
from truestep.capture.settings.courses import copy_of, highest_rate, is_schedule, run_ahead
from truestep.protocol.setups import Course, ScheduleState, Tick

_MOST_TICKS, _MOST_COURSES = 4096, 4


@dataclass
class _Followed:
    real: Callable[[], Any]
    kind: str
    start: Any = None
    """A copy from when it was found."""
    ticks: list[Tick] = field(default_factory=list)
    is_stepping: bool = False
    has_driven: bool = False


class Schedules:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._followed: list[_Followed] = []
        self.stepped: Any = WeakIdKeyDictionary()
        """The optimizers that have been called, with those that only call another."""

    def __bool__(self) -> bool:
        return bool(self._followed)

    def find(self, classes: Iterable[type]) -> set[type]:
        """Return the classes of new schedules. Stacks have their own, with no common base."""
        kinds = {id(kind) for kind in classes if is_schedule(kind) and kind.__weakrefoffset__}
        alive = gc.get_objects()
        are_of_a_kind = map(kinds.__contains__, map(id, map(type, alive)))
        alike = itertools.compress(alive, are_of_a_kind)
        found = [own for own in alike if _has_groups(own) and not _is_a_copy(own)]
        known = {id(own.real()) for own in self._followed}
        known.update(id(part) for own in found for part in _parts(own))
        new = [own for own in found if id(own) not in known]
        for schedule in new:
            self._followed.append(own := _Followed(weakref.ref(schedule), type(schedule).__name__))
            with contextlib.suppress(Exception):
                own.start = copy_of(schedule)
        return set(map(type, new))

    def step(self, schedule: Any, run: Callable[[], Any], is_told: bool) -> Any:
        own = next((own for own in self._followed if own.real() is schedule), None)
        if own is None or own.is_stepping:  # a subclass calls its base
            return run()
        own.is_stepping = True
        try:
            result = run()
        finally:
            own.is_stepping = False
        with self._journal.aside("settings"):
            if len(own.ticks) < _MOST_TICKS:
                rate = highest_rate(schedule.optimizer)
                own.ticks.append(Tick(lines.line(), self._journal.passes, rate, is_told))
        return result

    def forget_ticks(self) -> None:
        for own in self._followed:
            own.ticks = []

    def driving(self) -> list[str]:
        """The classes of the schedules that have been seen to drive an optimizer."""
        return [own.kind for own in self._followed if own.has_driven]

    def take(self, optimizer: Optimizer, is_last: bool) -> tuple[ScheduleState, ...]:
        """A schedule's own functions may have effects, so copies run only after the last step."""
        groups, weights, states = set(map(id, optimizer.param_groups)), _weights(optimizer), []
        for place, own in enumerate(self._followed):
            theirs = getattr(own.real(), "optimizer", None)
            drives = any(id(group) in groups for group in getattr(theirs, "param_groups", ()))
            is_idle = not (theirs is None or drives or _has_stepped(theirs, self.stepped))
            is_astray = is_idle and not weights.isdisjoint(_weights(theirs))
            course = _course(own) if is_last and place < _MOST_COURSES else None
            states.append(ScheduleState(own.kind, drives, is_astray, tuple(own.ticks), course))
            own.ticks, own.has_driven = [], own.has_driven or drives
        return tuple(states)


def _course(own: _Followed) -> Course | None:
    start, own.start = own.start, None
    with contextlib.suppress(Exception):
        return None if start is None else run_ahead(start)
    return None


def _has_groups(schedule: Any) -> bool:
    optimizer = getattr(schedule, "__dict__", {}).get("optimizer")
    is_more = isinstance(schedule, (nn.Module, Optimizer))
    return not is_more and bool(getattr(optimizer, "param_groups", None))


def _is_a_copy(schedule: Any) -> bool:
    return type(schedule.optimizer).__module__ == copy_of.__module__


def _parts(schedule: Any) -> list[Any]:
    """What a schedule holds. It steps any schedules among that by itself."""
    held = (own if type(own) in (list, tuple) else [own] for own in vars(schedule).values())
    return [part for own in held for part in own]


def _weights(optimizer: Any) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group.get("params", ())}


def _has_stepped(optimizer: Any, stepped: Container[Optimizer]) -> bool:
    inner = getattr(optimizer, "__dict__", {}).get("optimizer")
    return optimizer in stepped or (inner is not None and _has_stepped(inner, stepped))
