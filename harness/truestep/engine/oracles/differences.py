"""Finite differences, for a call that cannot be replayed and can only be made again.

Along a direction d, the change in <results, incoming gradient> must be <gradient, d>. The same
directions are tried with steps of several sizes. Rounding spoils the small steps and curvature the
large ones, each in its own way, so an error on which two sizes agree is the gradient's own.
"""

from __future__ import annotations

import functools
import math
import statistics
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from truestep.capture.pieces.piece import Piece
from truestep.capture.tape.cuts import STEPS

_NARROW_REACHES = (2.0**-4, 2.0**-3, 2.0**-6, 2.0**-8, 2.0**-10, 2.0**-12)
_WIDE_REACHES = (2.0**-8, 2.0**-10, 2.0**-6, 2.0**-12, 2.0**-4, 2.0**-14)
"""The steps, as shares of each element, with the likeliest first."""
_NARROW_FLOOR, _WIDE_FLOOR = 2.0**-8, 2.0**-10
_ACROSS = 8
"""How much larger the floor is for a random direction, whose terms mostly cancel."""
_DIRECTIONS, _MARGIN, _DEVIATIONS = 6, 4.0, 6.0
_SIZE_OF_A_ZERO = 2.0**-4
_CHUNK, _MOST_MOVED = 1 << 20, 1 << 18
_Move = Tuple[slice, Tensor]
"""Some elements of a flat tensor, with their new values."""


@dataclass(frozen=True)
class Slope:
    """How far some inputs' gradients are from the slope of the call, as shares of their size."""

    error: float
    limit: float
    factor: float | None = None

    @property
    def is_over(self) -> bool:
        return self.error > self.limit


@dataclass(frozen=True)
class _Probe:
    error: float
    bend: float
    """How much the two halves of the step disagree, which at a kink does not shrink with it."""
    grain: float
    """What the rounding of the results alone may do, which other directions need not show."""


def _chunks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """The tensors in runs that are small enough to widen."""
    for parts in zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in tensors)):
        wide = torch.float64 if parts[0].device.type in ("cpu", "cuda") else torch.float32
        yield [part.to(wide) for part in parts]


def _rms(values: Sequence[float]) -> float:
    size = math.sqrt(math.fsum(value * value for value in values) / len(values))
    return math.inf if math.isnan(size) else size


def _mean_size(values: Sequence[float]) -> float:
    mean = abs(sum(values)) / len(values)
    return math.inf if math.isnan(mean) else mean


class Differences:
    def __init__(self, piece: Piece, results: Sequence[Tensor], lost: float = 0.0) -> None:
        """`results` are those of the call when it is made again with the same inputs.

        `lost` is the share of a value that quantising it in the backward pass may have cost.
        """
        self._piece, self._middle, self._lost = piece, results, lost
        self._is_narrow = piece.arithmetic.epsilon > 2.0**-20
        self._reaches = _NARROW_REACHES if self._is_narrow else _WIDE_REACHES
        narrowest = piece.arithmetic.narrowest
        self._least = 2 * torch.finfo(narrowest).eps
        self._bulk = self._spread = self._grain = 0.0
        """Of the terms in <results, gradient>: their sizes summed, their norm, its rounding."""
        for place, incoming in piece.incoming.items():
            for result, gradient in _chunks(results[place], incoming):
                terms = (result * gradient).nan_to_num(0, 0, 0)
                spread, is_narrow = (
                    float(terms.norm()),
                    torch.equal(result, result.to(narrowest).to(result)),
                )
                epsilon = torch.finfo(narrowest if is_narrow else results[place].dtype).eps
                self._bulk += float(terms.abs().sum())
                self._spread = math.hypot(self._spread, spread)
                self._grain = math.hypot(self._grain, spread * epsilon / 3)

    def slope(self, names: Sequence[str]) -> Slope:
        """Judge these inputs' gradients together.

        Moving each element along its gradient's sign shows a wrong size, even in 16 bits. A random
        direction shows a part that is missing, which that one cannot see.
        """
        claim = math.fsum(
            float((value * gradient).abs().nansum())
            for name in names
            for value, gradient in _chunks(self._piece.inputs[name], self._piece.given[name])
        )
        floor = _NARROW_FLOOR if self._is_narrow else _WIDE_FLOOR
        # The signs of a gradient that is mostly rounding noise follow that noise.
        epsilon = max(self._piece.arithmetic.epsilon, self._lost / 2)
        bias = (epsilon * self._bulk / claim) ** 2 if claim else 0.0
        lost = (1 - self._lost) ** -2 - 1  # equal values round alike, in both operands
        along = self._along(names, True, floor + lost + bias) if claim else Slope(0.0, math.inf)
        if along.is_over:
            return along
        across = self._along(names, False, _ACROSS * floor + lost + math.sqrt(bias))
        return across if across.is_over or across.limit < along.limit else along

    def _along(self, names: Sequence[str], is_signed: bool, floor: float) -> Slope:
        trials: dict[float, list[_Probe]] = {reach: [] for reach in self._reaches}
        # By chance, one random direction may be at right angles to an error.
        quick = range(1 if is_signed else 2)

        @functools.lru_cache(maxsize=None)
        def trial(seed: int, reach: float) -> _Probe:
            return self._trial(names, is_signed, seed, reach)

        for reach in self._reaches[:2]:
            if all(abs(trial(seed, reach).error) <= floor for seed in quick):
                return Slope(abs(trial(0, reach).error), floor)
        for seed in range(_DIRECTIONS):
            for reach, own in trials.items():
                own.append(trial(seed, reach))
            least = min(_rms([each.error for each in own]) for own in trials.values())
            if seed and least <= floor:
                return Slope(least, floor)
        return _agreed(trials, floor, is_signed)

    def _trial(self, names: Sequence[str], is_signed: bool, seed: int, reach: float) -> _Probe:
        piece, ups, downs = self._piece, {}, {}
        claimed = squares = 0.0
        for number, name in enumerate(names):
            generator = torch.Generator().manual_seed(seed * 1000 + number)
            ups[name], downs[name], terms = self._moved(name, is_signed, generator, reach)
            claimed, squares = claimed + float(terms.sum()), squares + float(terms @ terms)
        try:
            rise, fall = (self._change(moves) for moves in (ups, downs))
        except (RuntimeError, ValueError, AssertionError):  # as for a step out of its domain
            return _Probe(math.nan, math.nan, math.nan)
        size = claimed if is_signed else math.sqrt(squares)
        if not is_signed and not any(piece.given[name].any() for name in names):
            size = self._spread * math.sqrt(reach * max(reach, self._least))  # nothing should move
        if not size:
            return _Probe(math.nan, math.nan, math.nan)
        return _Probe((rise - fall - claimed) / size, (rise + fall) / size, self._grain / size)

    def _moved(
        self, name: str, is_signed: bool, generator: torch.Generator, reach: float
    ) -> tuple[_Move, _Move, Tensor]:
        """An input's elements after a step each way, and what each should add to the change.

        No element changes its sign, so none crosses a kink at zero.
        """
        value, given = self._piece.inputs[name].detach(), self._piece.given[name]
        stride = next((own for own in STEPS if value.numel() <= own * _MOST_MOVED), STEPS[-1])
        where = slice(generator.initial_seed() % stride, None, stride)
        own, gradient = (t.reshape(-1)[where].cpu().double() for t in (value, given))
        # A step below the type's spacing is a whole one on fewer elements.
        share, reach = min(1.0, reach / self._least), max(reach, self._least)
        sizes, picks, signs = torch.rand(3, len(own), generator=generator, device="cpu")
        signs = gradient.sign() if is_signed else (signs - 0.5).sign()
        scale = own.abs().nan_to_num(0, 0, 0) if own.any() else _SIZE_OF_A_ZERO
        step = signs * (0.5 + sizes) * (picks < share) * reach * scale
        up, down = ((own + way).to(value.dtype) for way in (step, -step))
        terms = ((up.double() - down.double()) * gradient).nan_to_num(0, 0, 0)
        return (where, up), (where, down), terms

    def _change(self, moves: Mapping[str, _Move]) -> float:
        assert self._piece.again is not None
        changed = {}
        for name, (where, values) in moves.items():
            value = self._piece.inputs[name].detach()
            own = value.clone(memory_format=torch.contiguous_format)
            own.view(-1)[where] = values.to(own.device)
            changed[name] = own if value.is_contiguous() else torch.empty_like(value).copy_(own)
        results = self._piece.again(changed)
        return math.fsum(
            float(torch.where((moved == middle) | (own == 0), 0.0, (moved - middle) * own).sum())
            for place, incoming in self._piece.incoming.items()
            for moved, middle, own in _chunks(results[place], self._middle[place], incoming)
        )


def _agreed(trials: Mapping[float, Sequence[_Probe]], floor: float, is_signed: bool) -> Slope:
    """The error by the two neighbouring step sizes that agree best."""
    reaches, slopes = sorted(trials), []
    # Signed directions all see one error, so their noise averages out.
    size = _mean_size if is_signed else _rms
    errors = {reach: size([trial.error for trial in own]) for reach, own in trials.items()}
    for small, large in zip(reaches, reaches[1:]):
        apart = [one.error - other.error for one, other in zip(trials[small], trials[large])]
        limit = _MARGIN * _rms(apart)
        if is_signed and math.isfinite(limit):
            chance = _DEVIATIONS * statistics.stdev(apart) / math.sqrt(len(apart))
            limit = 2 * _mean_size(apart) + chance
        grain = _mean_size([trial.grain for trial in trials[small]])
        limit = (
            floor + max(limit, _MARGIN * grain) + _kink(trials[small], trials[large], large / small)
        )
        best = min(small, large, key=errors.__getitem__)
        ratio = 1 + math.fsum(trial.error for trial in trials[best]) / len(trials[best])
        slopes.append(Slope(errors[best], limit, 1 / ratio if is_signed and ratio else None))
    slope = min(slopes, key=lambda own: own.limit)
    # Steps that an inner rounding swallows agree too, and a size that does better overrules them.
    least = min(_rms([trial.error for trial in own]) for own in trials.values())
    return slope if least > slope.error / 3 else Slope(least, max(slope.limit, 3 * least))


def _kink(small: Sequence[_Probe], large: Sequence[_Probe], ratio: float) -> float:
    """The part of the bend that is left at a step of zero. There a slope has two right values."""
    left = _mean_size(
        [(ratio * one.bend - other.bend) / (ratio - 1) for one, other in zip(small, large)]
    )
    return min(left, _mean_size([trial.bend for trial in small]))
