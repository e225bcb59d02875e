"""Whether draws follow their law. Repeat scripts hold this text, so it imports only `laws`.

Each limit is a bound on a tail, Chernoff's or Hoeffding's, taken over all that is compared.
"""

from __future__ import annotations

import math
from typing import Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from truestep.engine.measure.laws import Law, laws_of

FALSE_ALARM = 1e-9
"""The chance that a right generator fails, over all operators of one run."""
MOST_TESTS = 2000
_SURPRISE = math.log(MOST_TESTS / FALSE_ALARM)
_ROUNDINGS = 2
_TWICE = {
    "seed": "under one seed",
    "state": "from one restored state of the generator",
    "generator": "from two generators with one seed",
}


class Tested(NamedTuple):
    test: str
    excess: float
    """Over 1 is a fault. It is infinite for what cannot happen at all."""
    words: str


def try_draws(draws: Mapping[str, Tensor], law: str, dtype: str) -> Iterator[Tested]:
    """Each test of what `take_draws` gave. A test rests on those before it, so stop at a fault."""
    kind = getattr(torch, dtype)
    numbers = torch.finfo(kind if kind.is_floating_point else torch.float32)
    rounding = _ROUNDINGS * numbers.eps
    calls = torch.stack([draws["first"][0], draws["next"][0]]).double()
    laws = laws_of(law, calls.shape[1])
    turns = [calls[:, turn :: len(laws)].contiguous() for turn in range(len(laws))]
    for own, values in zip(laws, turns):
        yield from _impossible(values, own, rounding)
    for other in draws["first"][1:]:
        if count := _unequal(other, draws["first"][0], rounding):
            words = f"{count:,} of its {len(other):,} results disagree with its own mask"
            yield Tested("mask", math.inf, words)
    if torch.equal(calls[0], calls[1]):
        yield Tested("between", math.inf, "two calls in a row give the same numbers")
    within, between = _relations(calls, laws)
    yield from (within, between)
    for own, values in zip(laws, turns):
        yield _shares(values.flatten(), own, numbers)
    for name, how in _TWICE.items():
        if name in draws and _unequal(draws[name], draws[f"{name} again"], rounding):
            yield Tested(name, math.inf, f"it gives other numbers each time {how}")
    if "seed" in draws:
        calls = torch.stack([draws["seed"][0], draws["other seed"][0]]).double()
        excess = _relations(calls, laws_of(law, calls.shape[1]))[1].excess
        yield Tested("other seed", excess, "two seeds give the same numbers, or related ones")


def _unequal(one: Tensor, other: Tensor, rounding: float) -> int:
    return int((~one.double().isclose(other.double(), rounding, 0)).sum())


def _impossible(values: Tensor, law: Law, rounding: float) -> Iterator[Tested]:
    if law.points is not None:
        nearest = law.points[torch.bucketize(values, law.edges)]
        is_possible = (values - nearest).abs() <= rounding * nearest.abs()
    else:
        low, high = law.low - rounding * abs(law.low), law.high + rounding * abs(law.high)
        is_possible = (values >= low) & (values <= high) & (values.isfinite() | law.has_far_tails)
    if len(strays := values[~is_possible]):
        words = f"{len(strays):,} of {values.numel():,} results are impossible"
        yield Tested("law", math.inf, f"{words}, such as {float(strays[0]):.7g}")
    elif law.is_shuffle and any(call.long().bincount().max() > 1 for call in values):
        yield Tested("law", math.inf, "it gives a number twice")


def _shares(values: Tensor, law: Law, numbers: torch.finfo) -> Tested:
    """The range between two edges whose share of the results is furthest from its chance."""
    edges, count, ends = law.edges, len(values), values.new_tensor([0, 1])

    def ranges(upper: Tensor, lower: Tensor) -> Tensor:
        return (torch.cat([upper, ends[1:]]) - torch.cat([ends[:1], lower])[:, None]).clamp(0, 1)

    # A kernel may round its results, and may draw its uniform numbers in the results' type.
    size = edges.abs() + sum(abs(_edge_at(law, share)) for share in (0.25, 0.75))
    blur = (numbers.eps * size + numbers.tiny) * (law.points is None)
    least, most = (law.below(edges + sign * blur) + sign * numbers.eps / 2 for sign in (-1, 1))
    seen = torch.bucketize(values, edges).bincount(minlength=len(edges) + 1).cumsum(0)[:-1]
    found = ranges(seen.double() / count, seen.double() / count)
    chance = found.clamp(ranges(least, most), ranges(most, least))
    surprise = torch.xlogy(found, found / chance) + torch.xlogy(
        1 - found, (1 - found) / (1 - chance)
    )
    surprise = count * surprise.masked_fill(found == chance, 0).triu()
    first, last = divmod(int(surprise.argmax()), len(surprise))
    right = ranges(law.below(edges), law.below(edges))[first, last]
    bounds = [f"above {edges[first - 1]:.4g}"] if first else []
    bounds += [f"at most {edges[last]:.4g}"] if last < len(edges) else []
    return Tested(
        "law",
        math.sqrt(max(0, float(surprise.max())) / (_SURPRISE + math.log(2 * surprise.numel()))),
        f"{100 * found[first, last]:.3g}% of {count:,} results are {' and '.join(bounds)}, "
        f"where {100 * right:.3g}% should be",
    )


def _edge_at(law: Law, share: float) -> float:
    return float(law.edges[(law.below(law.edges) - share).abs().argmin()])


def _relations(calls: Tensor, laws: Sequence[Law]) -> tuple[Tested, Tested]:
    """The strongest relation at any lag, within the two calls and between them.

    Each result counts by which half of its law it lies in, and by whether it lies in the middle.
    """
    count = calls.shape[1]
    is_coin = all(len(law.edges) == 1 for law in laws)
    marks = torch.empty(1 if is_coin else 2, 2, count)
    for turn, law in enumerate(laws):
        values, own = calls[:, turn :: len(laws)], marks[..., turn :: len(laws)]
        own[0] = values > _edge_at(law, 0.5)
        own[1:] = (values > _edge_at(law, 0.25)) & (values <= _edge_at(law, 0.75))
        own -= own.mean((1, 2), keepdim=True)
    length = -(-2 * count // 4096) * 4096
    spectra = torch.fft.rfft(marks, length)
    within = torch.fft.irfft((spectra * spectra.conj()).sum(1), length)[:, 1:count]
    between = torch.fft.irfft(spectra[:, 0] * spectra[:, 1].conj(), length)
    between = between.roll(count - 1, 1)[:, : 2 * count - 1]
    largest, variance = marks.abs().amax((1, 2)), marks.square().mean((1, 2))

    def strongest(test: str, sums: Tensor, lags: Tensor, pairs: Tensor, words: str) -> Tested:
        surprise = _SURPRISE + math.log(2 * sums.numel())
        excess = sums.abs() / (pairs * surprise / 2).sqrt() / largest.clamp(min=0.5)[:, None]
        mark, place = divmod(int(excess.argmax()), len(lags))
        related = float(sums[mark, place] / pairs[place] / variance[mark])
        words = words.format(abs(int(lags[place]))) + f" (correlation {related:.2g})"
        return Tested(test, float(excess[mark, place]), words)

    ahead, both = torch.arange(1, count), torch.arange(1 - count, count)
    apart = "results that lie {:,} apart in one call are related"
    shifted = "two calls in a row are related, at a shift of {:,}"
    return (
        strongest("within", within, ahead, 2.0 * (count - ahead), apart),
        strongest("between", between, both, 1.0 * (count - both.abs()), shifted),
    )
