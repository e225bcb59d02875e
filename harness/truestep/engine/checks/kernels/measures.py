"""A floating result against its right value: as a whole, by element, and by a fitted factor."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.capture.tape.cuts import Steps
from truestep.engine.measure.floors import FLOAT32_EPSILON, MARGIN, norm

_PEAK = 2.0
"""An element's floor is at least this many times the noise of a typical one."""
_DEVIATIONS = 6.0
"""How many standard deviations of rounding noise a fitted factor may be off."""


@dataclass(frozen=True)
class Precision:
    """What a healthy kernel may round to, as fractions of a value."""

    epsilon: float
    """The epsilon of the narrowest type that the call touches, or the target declares for it."""
    least: float
    """What float32 arithmetic may cost in any order and by any formula."""
    shared: float
    """What a rounded constant may cost, which every element then shares."""


@dataclass(frozen=True)
class Deviation:
    what: str
    error: float | None = None
    limit: float | None = None
    factor: float | None = None


def as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


class Measure:
    def __init__(
        self, actual: Tensor, exact: Tensor, before: Tensor | None, precision: Precision
    ) -> None:
        """`before` is given for an update in place, whose change may be far below its size."""
        self._precision, self._info = precision, torch.finfo(actual.dtype)
        rounded = as_real(exact.to(actual.dtype))
        actual, exact = as_real(actual), as_real(exact)
        self.actual, self.right = actual, exact
        # Masks and overflows would drown every other element, so they are judged apart.
        self._huge, self._is_spoilt = self._info.max / 4, False
        self._ordinary = self._broken = None
        if not float(exact.abs().max()) < self._huge or not math.isfinite(norm(actual)):
            self._is_spoilt = bool((exact.isnan() | (exact > self._info.max)).any())
            is_small = exact.abs() < self._huge
            is_lost = ~is_small & (actual * exact.sign() < self._huge / 2)
            self._broken = is_lost, ~actual.isfinite() & (is_small | actual.isnan())
            self._ordinary = is_small & actual.isfinite()
            actual, exact, rounded = map(self._only_ordinary, (actual, exact, rounded))
        self._exact, self._rounded, self._errors = exact, rounded, actual - exact
        self.size, self.error = norm(exact), norm(self._errors)
        work = self.size
        if before is not None:
            work = min(work, norm(exact - self._only_ordinary(as_real(before))))
        # Float16 must keep its subnormal numbers. The other types may flush theirs.
        self._tiny = self._info.tiny * (self._info.eps if self._info.tiny > 1e-10 else 1)
        self._relative = max(precision.epsilon / 8, FLOAT32_EPSILON)
        self.floor = max(
            norm(rounded - exact),
            self._relative * self.size,
            precision.least * work,
            self._tiny * math.sqrt(exact.numel()) / 2,
        )
        self._noise: Tensor | None = None
        self._kernel_fits: list[float] = []
        self._kernel_floor, self._nudged_fit = self.floor, 0.0

    def _only_ordinary(self, tensor: Tensor) -> Tensor:
        return tensor if self._ordinary is None else tensor.masked_fill(~self._ordinary, 0)

    @functools.cached_property
    def _weighting(self) -> tuple[Tensor, float]:
        """Each error's weight in the factor, and what share of one rounding's noise is left in it.

        Equal elements round alike, so they count as one. Nor may a few large ones decide.
        """
        shares = self._exact.flatten() / self.size
        _, groups, counts = self._rounded.flatten().unique(return_inverse=True, return_counts=True)
        weights = shares / shares.square().clamp(min=1 / len(shares)) / counts[groups]
        weights /= weights @ shares
        return weights / self.size, norm(torch.bincount(groups, weights * shares))

    def _factor_of(self, errors: Tensor) -> float:
        return float(errors.flatten() @ self._weighting[0]) if self.size else 0.0

    def widen(self, twin: Tensor, is_kernel: bool, most: float = math.inf) -> None:
        """Allow for what a twin got. One that `is_kernel` is a real kernel's, and not nudged.

        A twin that is off by more than `most` of the size is itself wrong, and counts for nothing.
        """
        if twin.numel() * (1 + twin.is_complex()) != self._exact.numel():
            return
        errors = self._only_ordinary(as_real(twin)).view_as(self._exact) - self._exact
        if not math.isfinite(error := norm(errors)):
            self._is_spoilt |= is_kernel
            error = norm(errors := errors.nan_to_num(0, 0, 0))
        if error > max(most * self.size, self._info.tiny * math.sqrt(errors.numel())):
            return
        self.floor = max(self.floor, error)
        self._noise = errors.abs() if self._noise is None else self._noise.maximum(errors.abs())
        if is_kernel:
            self._kernel_fits.append(self._factor_of(errors))
            self._kernel_floor = max(self._kernel_floor, error)
        else:
            self._nudged_fit = max(self._nudged_fit, abs(self._factor_of(errors)))

    def _element_limits(self) -> Tensor:
        typical = _PEAK * self.floor / math.sqrt(self._exact.numel())
        relative = max(self._precision.epsilon / 2, self.floor / (self.size or math.inf))
        floors = (self._exact.abs() * min(relative, 1 / 32)).clamp_(min=typical)
        return MARGIN * (floors if self._noise is None else floors.maximum(self._noise))

    def _factor_excess(self) -> tuple[float, float]:
        """How many limits the factor is from the nearest that a healthy kernel has; that limit."""
        shared, least = self._precision.shared, MARGIN * self._precision.least
        size = self.size or math.inf
        plain = float(self._errors.flatten() @ self._exact.flatten()) / size / size
        if abs(plain) < (limit := math.hypot(shared, least)) / 4:  # as most are, and it is cheaper
            return abs(plain) / limit, limit
        spread = self._weighting[1]
        noise = _DEVIATIONS * spread / self.size
        # A nudge across a kink raises the floor a lot, and hardly moves the factor.
        nudged = min(noise * self.floor, (1 + MARGIN * spread) * self._nudged_fit)
        least = max(least, noise * self._kernel_floor, nudged)
        healthy = [(fit, shared) for fit in (0.0, self._factor_of(self._rounded - self._exact))]
        healthy += [(fit, self._precision.epsilon / 8) for fit in self._kernel_fits]
        own = self._factor_of(self._errors)
        limits = ((fit, math.hypot(constant, least)) for fit, constant in healthy)
        return min((abs(own - fit) / limit, abs(fit) + limit) for fit, limit in limits)

    def excess(self) -> float:
        """The largest error over its limit: as a whole, by element, or by the fitted factor."""
        if self._broken_places() is not None:
            return math.inf
        if not self.error:
            return 0.0
        by_element = float((self._errors.abs() / self._element_limits()).max())
        return max(self.error / (MARGIN * self.floor), by_element, self._factor_excess()[0])

    def _broken_places(self) -> Tensor | None:
        if self._broken is None:
            return None
        # Where one element overflows, kernels differ in how many others it spoils.
        places = self._broken[0] if self._is_spoilt else self._broken[0] | self._broken[1]
        return places if places.any() else None

    def is_blind(self) -> bool:
        return 0 < self.size <= MARGIN * self.floor

    def fault(self, cut: Steps) -> Deviation:
        if (broken := self._broken_places()) is not None:
            return Deviation(wrong_elements(broken, self.actual, self.right, cut), math.inf)
        wrong, limit = self._errors.abs() > self._element_limits(), MARGIN * self.floor
        fit = self._factor_of(self._errors)
        rest = self._errors - fit * self._exact
        if self.size and self._exact.numel() > 1 and self._factor_excess()[0] > 1:
            scaled = max(1, abs(1 + fit))
            if (
                norm(rest) <= limit * scaled
                and (rest.abs() <= self._element_limits() * scaled).all()
            ):
                factor = 1 + fit if self.actual.any() else 0.0
                words = f"is ×{factor:.6g} of the right one"
                return Deviation(words, abs(fit), self._factor_excess()[1], factor)
        if self.error > limit and self.size:
            words = (
                wrong_elements(wrong, self.actual, self.right, cut) if wrong.any() else "differs"
            )
            return Deviation(words, self.error / self.size, limit / self.size)
        if wrong.any():
            return Deviation(wrong_elements(wrong, self.actual, self.right, cut))
        return Deviation("leans to one side", abs(fit), self._factor_excess()[1])


def wrong_elements(wrong: Tensor, actual: Tensor, exact: Tensor, cut: Steps) -> str:
    """Say where the wrong elements lie in the whole tensor, of which `cut` took a sample."""
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    example = f"{float(actual[first]):.7g}, not {float(exact[first]):.7g}"
    if not wrong.ndim:
        return f"is {example}"
    cut = (*cut, *[(0, 1)] * wrong.ndim)
    box = []
    for dim, (start, step) in enumerate(cut[: wrong.ndim]):
        low, high = int(places[:, dim].min()), int(places[:, dim].max())
        ends = f"{start + low * step}" + f":{start + high * step + 1}" * (high > low)
        box.append(":" if high - low + 1 == wrong.shape[dim] else ends)
    within = f", all in [{', '.join(box)}]" if set(box) != {":"} and len(places) > 1 else ""
    index = [start + place * step for place, (start, step) in zip(first, cut)]
    return f"is wrong in {len(places)} of {wrong.numel()} elements{within} ({index} is {example})"
