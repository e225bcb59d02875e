"""Running a copy of a schedule ahead, on a stand-in for its optimizer."""

from __future__ import annotations

import contextlib
import io
import math
import time
import types
import warnings
from typing import Any, Callable

from torch import Tensor
from torch.optim import Optimizer

from truestep.protocol.setups import Course

_WALKED, _MOST_WALKED, _SECONDS = 256, 100_000, 0.15
"""Steps that every copy takes one by one, and the bounds for one that cannot jump."""
_FARTHEST, _STRIDE = 10_000_000, 1.03
_LEVEL = 1e-12
"""Rates that differ by this share of the peak are level."""


class _Rates(Optimizer):
    """It has an optimizer's options, and no weights."""

    def __init__(self, real: Any) -> None:
        self.defaults, self.state = dict(getattr(real, "defaults", {})), {}  # type: ignore[assignment]
        self.param_groups = [_copied({**own, "params": []}, {}) for own in real.param_groups]


def is_schedule(kind: type) -> bool:
    """Whether a class is used as torch's schedules are, whatever it derives from."""
    try:
        return all(type.__getattribute__(kind, name) for name in ("get_last_lr", "step"))
    except AttributeError:
        return False


def highest_rate(optimizer: Any) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


def copy_of(schedule: Any) -> Any:
    return _copied(schedule, {id(schedule.optimizer): _Rates(schedule.optimizer)})


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Unlike `deepcopy`, this leaves out whatever else a schedule holds, such as a whole model."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Optimizer):
        return copies.setdefault(id(value), _Rates(value))
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _copied(value.__self__, copies))
    if type(value) in (list, tuple):
        return type(value)(_copied(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    if is_schedule(type(value)):
        own = copies[id(value)] = object.__new__(type(value))
        vars(own).update(_copied(dict(vars(value)), copies))
        return own
    return value


def run_ahead(start: Any) -> Course | None:
    """The course from a copy. None if it needs to be told something, such as a metric."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        walker, rates = copy_of(start), {0: highest_rate(start.optimizer)}
        _walk(walker, rates, _WALKED)
        if jump := _jump_of(start, walker, rates):
            with contextlib.suppress(Exception):  # a schedule may refuse to go past its end
                _leap(jump, rates)
        elif len(rates) > _WALKED:
            _walk(walker, rates, _MOST_WALKED)
        points = sorted(rates.items())
        if len(points) < 2 or not all(map(math.isfinite, rates.values())):
            return None
        points = _thinned(points)
        return Course(tuple(points), *_turns(points), _ignores_the_rate(start, rates[1]))


def _walk(schedule: Any, rates: dict[int, float], last: int) -> None:
    until = time.thread_time() + _SECONDS
    with contextlib.suppress(Exception):
        while len(rates) <= last and (len(rates) % 8 or time.thread_time() < until):
            schedule.step()
            rates[len(rates)] = highest_rate(schedule.optimizer)


def _jump_of(start: Any, walker: Any, rates: dict[int, float]) -> Callable[[int], float] | None:
    """A way to any place at once, if `step(place)` gives the rates that the walk did."""
    own, until = copy_of(start), time.thread_time() + _SECONDS
    for name, first in vars(start).items():
        if type(first) is int and vars(walker).get(name) == first + _WALKED:

            def jump(steps: int, first: int = first) -> float:
                if time.thread_time() > until:
                    raise TimeoutError
                own.step(first + steps)
                return highest_rate(own.optimizer)

            with contextlib.suppress(Exception):
                if all(math.isclose(jump(n), rates[n], abs_tol=1e-15) for n in (_WALKED, 7, 100)):
                    return jump
    return None


def _leap(jump: Callable[[int], float], rates: dict[int, float]) -> None:
    """Go on in growing strides, and then close in on the two turns."""
    place = _WALKED
    with contextlib.suppress(Exception):
        while (place := int(place * _STRIDE)) < _FARTHEST:
            rates[place] = jump(place)
    for _ in range(8):
        places = sorted(rates)
        for turn in _turns([(place, rates[place]) for place in places]):
            low, high = places[max(turn - 2, 0)], places[min(turn + 2, len(places) - 1)]
            between = range(low, high, max(1, (high - low) // 24))
            rates.update({place: jump(place) for place in between if place not in rates})


def _turns(points: list[tuple[int, float]]) -> tuple[int, int]:
    rates = [rate for _, rate in points]
    level, peak = _LEVEL * max(rates), 0
    for place, rate in enumerate(rates):
        if rate < rates[peak] - level:
            break
        peak = place if rate > rates[peak] + level else peak
    low = peak
    for place in range(peak, len(rates)):
        if rates[place] > rates[low] + level:
            break
        low = place if rates[place] < rates[low] - level else low
    return peak, low


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Keep the first points, those round the turns, and enough of the rest to draw."""
    turns, kept = _turns(points), [points[0]]
    for index, point in enumerate(points[1:], 1):
        is_near = min(abs(index - turns[0]), abs(index - turns[1])) <= 2
        if is_near or index <= _WALKED or point[0] >= 1.01 * kept[-1][0]:
            kept.append(point)
    return kept


def _ignores_the_rate(start: Any, right: float) -> bool:
    own = copy_of(start)
    for group in own.optimizer.param_groups:
        group["lr"] = 2 * group["lr"] + 1
    own.step()
    return highest_rate(own.optimizer) == right
