"""The laws of random numbers. Repeat scripts hold this text, so it imports only torch."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

_TAILS = [2.0**-power for power in range(6, 21)]
_LEVELS = sorted([*_TAILS, *(n / 32 for n in range(1, 32)), *(1 - tail for tail in _TAILS)])


@dataclass(frozen=True, eq=False)
class Law:
    below: Callable[[Tensor], Tensor]
    """The chance of a result that is at most this."""
    low: float = -math.inf
    high: float = math.inf
    points: Tensor | None = None
    """The only possible results, if they are few."""
    has_far_tails: bool = False
    """A result may overflow its type."""
    is_shuffle: bool = False

    @functools.cached_property
    def edges(self) -> Tensor:
        """Where results are cut into bins: between the points, or at fixed shares of the law."""
        if self.points is not None:
            return (self.points[1:] + self.points[:-1]) / 2
        levels = torch.tensor(_LEVELS, dtype=torch.float64)
        found, step = torch.zeros_like(levels), 32.0  # a bisection, on a scale that reaches far
        for _ in range(44):
            found += torch.where(self.below(found.sinh()) < levels, step, -step)
            step /= 2
        return found.sinh()


def uniform(low: float, high: float) -> Law:
    return Law(lambda x: ((x - low) / (high - low)).clamp(0, 1), low, high)


def shuffled(count: int) -> Law:
    return Law(uniform(-0.5, count - 0.5).below, 0, count - 1, is_shuffle=True)


def normal(mean: float, spread: float) -> Law:
    return Law(lambda x: torch.erfc((mean - x) / spread / math.sqrt(2)) / 2)


def log_normal(mean: float, spread: float) -> Law:
    return Law(lambda x: normal(mean, spread).below(x.clamp(min=0).log()), 0)


def cauchy(median: float, width: float) -> Law:
    return Law(lambda x: 0.5 + torch.atan((x - median) / width) / math.pi, has_far_tails=True)


def gamma(shape: float, rate: float = 1) -> Law:
    return Law(lambda x: torch.igamma(torch.full_like(x, shape), rate * x.clamp(min=0)), 0)


def beta(a: int, b: int) -> Law:
    def below(x: Tensor) -> Tensor:
        x, n = x.clamp(0, 1), a + b - 1
        terms = [math.comb(n, k) * x**k * (1 - x) ** (n - k) for k in range(a, n + 1)]
        return torch.stack(terms).sum(0)

    return Law(below, 0, 1)


def weighted(weights: Sequence[float], values: Sequence[float] = ()) -> Law:
    """These values, or else the weights' places, each as likely as its weight."""
    pairs = [pair for pair in zip(values or range(len(weights)), weights) if pair[1]]
    points, chances = torch.tensor(pairs, dtype=torch.float64).T.contiguous()
    sums = torch.cat([chances.new_zeros(1), chances.cumsum(0) / chances.sum()])
    return Law(lambda x: sums[torch.bucketize(x, points, right=True)], points=points)


def second_pick(weights: Sequence[float]) -> Law:
    """The second of two picks, where the first is not put back."""
    odds = [weight / (sum(weights) - weight) for weight in weights]
    return weighted([weight * (sum(odds) - own) for weight, own in zip(weights, odds)])


def coin(chance: float, low: float = 0, high: float = 1) -> Law:
    return weighted([1 - chance, chance], [low, high])


def alpha_dropped(rate: float) -> Law:
    """What alpha dropout makes of ones."""
    alpha = 1.7580993408473766
    scale = ((alpha**2 * rate + 1) * (1 - rate)) ** -0.5
    return coin(1 - rate, scale * alpha * (rate - 1), scale * (1 + alpha * rate))


def whole(low: int, end: int) -> Law:
    return weighted([1] * (end - low), range(low, end))


# These two are cut off where a result is less likely than 1e-25.
def geometric(chance: float) -> Law:
    tries = range(1, math.ceil(-58 / math.log1p(-chance)))
    return weighted([(1 - chance) ** k for k in tries], tries)


def poisson(rate: float) -> Law:
    counts = range(int(rate + 12 * math.sqrt(rate)) + 30)
    return weighted([math.exp(k * math.log(rate) - math.lgamma(k + 1)) for k in counts])


def binomial(count: int, chance: float) -> Law:
    odds = chance / (1 - chance)
    return weighted([math.comb(count, k) * odds**k for k in range(count + 1)])


@functools.lru_cache(maxsize=None)
def laws_of(text: str, count: int) -> list[Law]:
    """The laws that an expression in this module's names gives, for a call with `count` results."""
    made: Any = eval(text, {**globals(), "count": count})
    return [made] if isinstance(made, Law) else list(made)
