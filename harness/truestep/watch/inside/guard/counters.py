"""What `guard` notes at every step, and the signs in that which call for a look."""

from __future__ import annotations

import collections
import math
import time
import weakref
from typing import Any, Hashable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.protocol.guarded import Counts, EpochStart
from truestep.protocol.order import FetchedBatch
from truestep.protocol.setups import DEAD_RATE

_MOST_SEEN, _MOST_POINTS, _TIMES_OF_A_HABIT = 256, 200, 3
_FIRST_BATCHES, _EPOCHS_KEPT = 4, 3
_ELEMENTS_OF_A_GRADIENT = 4096
_READ_SECONDS = 1.0
"""How long numbers may wait on a device, since to read them stalls it."""
_HOST_SECONDS = 0.05
"""The same for the host, where many are read as quickly as one. A gradient is sized this often."""
_WALK_SHARE = 0.002
"""The share of the job's time that reading its modules' modes may take."""
_LAZY = ("xla", "lazy", "meta")
_CALM_STEPS, _SPREADS, _LEAST_SPIKE = 8, 6, math.log(1.5)


class Curve:
    """Means over stretches of steps, which double in length as the job goes on."""

    def __init__(self) -> None:
        self._points: list[tuple[int, float]] = []
        self._length, self._count, self._sum, self._step = 1, 0, 0.0, 0

    def add(self, step: int, value: float) -> None:
        self._count, self._sum, self._step = self._count + 1, self._sum + value, step
        if self._count == self._length:
            self._points, self._count, self._sum = list(self.points()), 0, 0.0
        if len(points := self._points) == _MOST_POINTS:
            pairs = zip(points[::2], points[1::2])
            self._points = [(last, (one + other) / 2) for (_, one), (last, other) in pairs]
            self._length *= 2

    def points(self) -> tuple[tuple[int, float], ...]:
        rest = [(self._step, self._sum / self._count)] if self._count else []
        return (*self._points, *rest)


class UsualSize:
    """The usual size of a number, on a scale of ratios."""

    def __init__(self) -> None:
        self._count, self._mean, self._variance = 0, 0.0, 0.0

    def is_a_spike(self, value: float) -> bool:
        if not 0 < abs(value) < math.inf:
            return not math.isfinite(value)
        self._count += 1
        off, weight = math.log(abs(value)) - self._mean, 1 / min(self._count, 32)
        limit = max(_LEAST_SPIKE, _SPREADS * math.sqrt(self._variance))
        self._mean += weight * off
        self._variance = (1 - weight) * (self._variance + weight * off**2)
        return self._count > _CALM_STEPS and abs(off) > limit


class Habit:
    """The states that something has had, and the one in which it usually is."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._last: Hashable = None
        self._usual: Hashable = None
        self._times, self._has_told = 0, False

    def is_news(self, state: Hashable) -> bool:
        """Whether the state is new, or was rare and now stays."""
        self._times, self._last = self._times + 1 if state == self._last else 1, state
        if state not in self._seen and len(self._seen) < _MOST_SEEN:
            self._seen.add(state)
            self._has_told = True
            return True
        self._has_told &= self._times > 1
        if self._times != _TIMES_OF_A_HABIT:
            return False
        before, self._usual = self._usual, state
        return before not in (None, state) and not self._has_told


class Counters:
    def __init__(self) -> None:
        self.signs: set[str] = set()
        """The ids of the reasons for a look that have come up, until someone takes them."""
        self._habits: dict[str, Habit] = collections.defaultdict(Habit)
        self._order = self._ticks = 0
        self._modules: list[weakref.ref[nn.Module]] = []
        self._next_walk = self._read_at = 0.0
        self._next_size: dict[int, float] = {}
        self._losses: list[Tensor] = []
        self._unread: list[tuple[int, int, list[Tensor], Tensor | None]] = []
        self._levels: dict[Hashable, UsualSize] = collections.defaultdict(UsualSize)
        self._loss_curve, self._rate_curve = Curve(), Curve()
        self._rates: dict[int, float] = {}
        self._top_rate, self._rateless_since = 0.0, 0
        self._not_finite = self._first_not_finite = self._not_finite_since = 0
        self._starts: collections.deque[EpochStart] = collections.deque(
            maxlen=_FIRST_BATCHES * _EPOCHS_KEPT
        )
        self.loss_scale: Tensor | None = None

    def _note(self, reason: str, state: Hashable) -> None:
        if self._habits[reason].is_news(state):
            self.signs.add(reason)

    def call(self, name: str) -> None:
        self._order = hash((self._order, name))
        self._ticks += name == "tick"

    def follow(self, roots: Iterable[nn.Module]) -> None:
        """Read the modes of these models from now on."""
        self._modules = [weakref.ref(own) for root in roots for own in root.modules()]

    def first_forward(self, args: Sequence[Any], kwargs: Any, is_due: bool) -> None:
        """A step calls its first model. With `is_due`, the modes are read whatever that costs."""
        first = next((own for own in (*args, *kwargs.values()) if type(own) is Tensor), None)
        if first is not None and not first.is_nested:
            self._note("shape", first.shape)
        if (began := time.monotonic()) < self._next_walk and not is_due:
            return
        modules = [own for ref in self._modules if (own := ref()) is not None]
        self._note("modes", hash(tuple([own.training for own in modules])))
        weights = (weight for own in modules for weight in own._parameters.values())
        self._note("weights", hash(tuple([w is not None and w.requires_grad for w in weights])))
        self._next_walk = began + (time.monotonic() - began) / _WALK_SHARE

    def backward(self, root: Any, step: int, drawn: FetchedBatch | None) -> None:
        self.call("backward")
        if _is_readable(root) and not root.ndim and len(self._losses) < _MOST_SEEN:
            scale = self.loss_scale if _is_readable(self.loss_scale) else None
            self._losses.append(root.detach() if scale is None else root.detach() / scale)
        self.loss_scale = None
        if drawn and drawn.place < _FIRST_BATCHES:
            self._starts.append(EpochStart(drawn, step))

    def before_step(self, optimizer: Optimizer, number: int, step: int) -> None:
        """`number` is the optimizer's own, and stands for it."""
        size, now = None, time.monotonic()
        if now >= self._next_size.get(number % _MOST_SEEN, 0):
            self._next_size[number % _MOST_SEEN] = now + _HOST_SECONDS
            size = _size_of_a_gradient(optimizer)
        self._note_numbers(step, number, size)
        rates = (group.get("lr") for group in optimizer.param_groups)
        rate = max((own for own in rates if isinstance(own, (int, float))), default=None)
        if rate is None:
            return
        last, self._rates[number % _MOST_SEEN] = self._rates.get(number % _MOST_SEEN), rate
        if last and not last / 4 <= rate <= last * 4:
            self.signs.add("rate")
        self._rate_curve.add(step, rate)
        self._top_rate = max(self._top_rate, rate)
        is_dead = rate < DEAD_RATE * self._top_rate
        self._rateless_since = (self._rateless_since or step) if is_dead else 0

    def end_step(self, number: int, step: int) -> None:
        """An optimizer has stepped, or was passed over."""
        if self._losses:
            self._note_numbers(step, number, None)
        if step > 1:  # what a loop does after its step counts towards the next
            self._note("order", (self._order, number))
        self._order = 0

    def _note_numbers(self, step: int, number: int, size: Tensor | None) -> None:
        self._unread.append((step, number, self._losses, size))
        first, self._losses = self._losses[0] if self._losses else size, []
        patience = _HOST_SECONDS if first is not None and first.is_cpu else _READ_SECONDS
        if time.monotonic() > self._read_at + patience:
            self._read()

    def _read(self) -> None:
        unread, self._unread, self._read_at = self._unread, [], time.monotonic()
        for step, number, losses, size in unread:
            if size is not None and self._levels["size", number % _MOST_SEEN].is_a_spike(
                float(size)
            ):
                self.signs.add("spike")
            if not losses:
                continue
            loss = sum(map(float, losses))
            if self._levels["loss", number % _MOST_SEEN].is_a_spike(loss):
                self.signs.add("spike")
            if math.isfinite(loss):
                self._not_finite_since = 0
                self._loss_curve.add(step, loss)
            else:
                self._not_finite += 1
                self._first_not_finite = self._first_not_finite or step
                self._not_finite_since = self._not_finite_since or step

    def counts(self, schedules: Sequence[str], line: str) -> Counts:
        self._read()
        return Counts(
            self._loss_curve.points(),
            self._rate_curve.points(),
            self._not_finite,
            self._first_not_finite,
            self._not_finite_since,
            self._rateless_since,
            self._ticks,
            tuple(schedules),
            tuple(self._starts),
            line,
        )


def _size_of_a_gradient(optimizer: Optimizer) -> Tensor | None:
    weights = optimizer.param_groups[0]["params"] if optimizer.param_groups else ()
    gradient: Any = weights[-1].grad if weights else None
    gradient = getattr(gradient, "_local_tensor", gradient)
    if not (_is_readable(gradient) and gradient.is_contiguous()):
        return None
    size: Tensor = torch.linalg.vector_norm(gradient.detach().view(-1)[:_ELEMENTS_OF_A_GRADIENT])
    return size


def _is_readable(tensor: Any) -> bool:
    """To read a lazy tensor would cut its graph in two."""
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and tensor.element_size() > 1
        and (tensor.is_cpu or tensor.device.type not in _LAZY)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
