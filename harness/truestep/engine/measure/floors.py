"""Limits that come from the CPU's own rounding error, never from a hand-set tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from truestep.findings import Finding, Layer, Verdict

MARGIN = 4.0
NOISE_MARGIN = 32.0
"""The margin for a tensor that is all rounding noise, like the gradient of attention's key bias."""
LEAST_FLOOR = 2.0**-15
FLOAT32_EPSILON = 2.0**-23
MOST_TWINS = 64
BEYOND_REACH, TWINS_TO_BE_SURE = 8.0, 3
"""An error of so many limits, after so many twins, is one that no further twin would explain."""
_PIECE = 1 << 19
"""A large tensor is measured in pieces that stay in the cache, and are worth waking threads for."""


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.flatten().split(_PIECE) if tensor.numel() > _PIECE else [tensor]


def norm(tensor: Tensor) -> float:
    if tensor.numel() > _PIECE:
        return math.hypot(*map(norm, pieces(tensor)))
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def joint_norm(tensors: Iterable[Tensor]) -> float:
    return math.sqrt(sum(norm(tensor) ** 2 for tensor in tensors))


def distance(one: Tensor, other: Tensor) -> float:
    if one.numel() > _PIECE and one.shape == other.shape:
        return math.hypot(*map(distance, pieces(one), pieces(other)))
    return norm(one.double() - other.double())


def nearest_mix(target: Tensor, matrix: Tensor) -> tuple[Tensor, float]:
    """The mix of a matrix's columns that is nearest to `target`, and how far off that is."""
    mix = torch.linalg.pinv(matrix.double()) @ target.double()
    return mix, distance(matrix.double() @ mix, target)


def spacing(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring numbers of `dtype` at each element."""
    info = torch.finfo(dtype)
    exponent = tensor.double().abs().clamp(min=info.tiny).log2().floor()
    return torch.exp2(exponent) * info.eps


def forgiven_norm(difference: Tensor, slack: Tensor | None) -> float:
    return norm(difference if slack is None else (difference.abs() - slack).clamp(min=0))


@dataclass
class Gauge:
    """One tensor of the target, held against its right value."""

    stage: str
    step: int
    name: str
    error: float
    size: float
    """The norm of what there is to see, against which the error is reported."""
    floor: float
    error_of_nothing: float
    """The error that a target would have if it had computed nothing."""
    fit: tuple[float, float] | None = None
    """The multiple of the right value that is nearest, and how far off that still is."""
    in_doubt: bool = False
    """Whether the tensor is not judged: it was over its limit when the search for noise gave up."""

    @classmethod
    def measure(
        cls,
        stage: str,
        step: int,
        name: str,
        actual: Tensor,
        exact: Tensor,
        floor: float | None = None,
        slack: Tensor | None = None,
    ) -> Gauge:
        """Hold a tensor against its right value.

        `slack` is what each element may be off for free, where it was rounded for storage.
        """
        size = norm(exact)
        floor = LEAST_FLOOR * size if floor is None else floor
        if slack is None:
            error = distance(actual, exact)
        else:
            error = forgiven_norm(actual.double() - exact.double(), slack)
        nothing = size if slack is None else forgiven_norm(exact, slack)
        gauge = cls(stage, step, name, error, size, floor, nothing)
        if gauge.over and size > 0 and math.isfinite(error) and exact.numel() > 1:
            actual, exact = actual.double(), exact.double()
            factor = float((actual * exact).sum()) / size**2
            gauge.fit = factor, forgiven_norm(actual - factor * exact, slack)
        return gauge

    def widen(self, noise: float) -> None:
        if math.isfinite(noise):
            self.floor = max(self.floor, noise)

    @property
    def limit(self) -> float:
        is_noise = self.size < self.floor and self.stage != "update"
        return self.floor * (NOISE_MARGIN if is_noise else MARGIN)

    @property
    def over(self) -> bool:
        return not self.error <= self.limit

    @property
    def factor(self) -> float | None:
        """What the right value was multiplied by, if that is all that is wrong."""
        fits = self.fit is not None and self.fit[1] <= self.limit * max(1, abs(self.fit[0]))
        return self.fit[0] if self.fit and fits else None

    def beyond_reach(self, twins: int, smooth: bool, is_scaled: bool) -> bool:
        """Whether more twins would be wasted. Near a kink, one twin in many shows the noise.

        A kink turns some gradient, so it is no excuse where the whole step `is_scaled`.
        """
        if not math.isfinite(self.error):
            return True
        far = self.error > BEYOND_REACH * self.limit
        if smooth:
            return far and twins >= TWINS_TO_BE_SURE
        return far and twins >= 8 and (is_scaled or self.error > 0.5 * self.size)

    def finding(self) -> Finding:
        where = (self.stage, self.step, self.name)
        if not math.isfinite(self.error):
            return Finding.of("not_finite", where)
        if self.size == 0:
            kind = "should_not_move" if self.stage == "update" else "should_be_zero"
            return Finding.of(kind, where, norm=self.error)
        error, limit = self.error / self.size, self.limit / self.size
        return Finding.of("over_limit", where, error=error, limit=limit, factor=self.factor)


def needs_no_twin(gauges: Iterable[Gauge]) -> bool:
    """Whether all lie well within their least floors, which a twin could only widen."""
    return all(gauge.error <= gauge.floor / MARGIN for gauge in gauges)


def run_twins(run_twin: Callable[[int], None], is_settled: Callable[[int], bool], most: int) -> int:
    """Run twin 0, then up to `most` nudged twins until it is settled. Return how many of those."""
    run_twin(0)
    twins = 0
    while twins < most and not is_settled(twins):
        twins += 1
        run_twin(twins)
    return twins


def settle(
    gauges: Sequence[Gauge],
    run_twin: Callable[[int], None],
    smooth: bool,
    failed_before: int = 0,
    gives_up: bool = True,
) -> int:
    """Run twins while anything is over, and return how many were nudged.

    `failed_before` counts the tensors that are left out for having failed at an earlier step.
    """

    def is_settled(twins: int) -> bool:
        over = [gauge for gauge in gauges if gauge.over]
        factors = [gauge.factor for gauge in over if gauge.stage == "gradient"]
        is_scaled = len(factors) > max(2, len(gauges) / 2) and all(factors)
        doubtful = [gauge for gauge in over if not gauge.beyond_reach(twins, smooth, is_scaled)]
        wrong = failed_before + len(over) - len(doubtful)
        if gives_up and wrong > (failed_before + len(gauges)) / 2:
            # More twins would only lengthen the list. A later step's loss is still worth them.
            for gauge in doubtful:
                gauge.in_doubt = not (failed_before and gauge.stage == "forward")
        return all(gauge.in_doubt for gauge in doubtful)

    return run_twins(run_twin, is_settled, MOST_TWINS)


def tally(verdict: Verdict, gauges: Collection[Gauge]) -> None:
    """Add the gauges to the verdict. A tensor is reported at its first bad step and first NaN."""
    reported = {finding.subject for finding in verdict.findings}
    per_step: dict[tuple[str, int], int] = {}
    for gauge in gauges:
        per_step[gauge.stage, gauge.step] = per_step.get((gauge.stage, gauge.step), 0) + 1
        if gauge.in_doubt:
            verdict.blind += 1
            verdict.loss_in_doubt |= gauge.stage == "forward"
        elif gauge.over:
            verdict.judged += 1
            if (finding := gauge.finding()).subject not in reported:
                reported.add(finding.subject)
                verdict.findings.append(finding)
        elif gauge.size > 0:
            if gauge.error_of_nothing <= gauge.limit:
                verdict.blind += 1
            else:
                verdict.judged += 1
                verdict.would_catch(gauge.stage, (gauge.limit + gauge.error) / gauge.size)
            if gauge.limit > 0:
                verdict.closest = max(verdict.closest, gauge.error / gauge.limit)
    for (stage, _), count in per_step.items():
        verdict.compared[stage] = max(count, verdict.compared.get(stage, 0))
    if not verdict.layers:
        verdict.layers = _first_bad_layers([gauge for gauge in gauges if not gauge.in_doubt])


def _first_bad_layers(gauges: Collection[Gauge]) -> list[Layer]:
    # The loss is one number; its gradients tell more.
    over = sorted((g for g in gauges if g.over), key=lambda g: (g.step, g.stage == "forward"))
    where = (over[0].stage, over[0].step) if over else None
    return [
        Layer(g.stage, g.step, g.name, g.error / g.size, g.limit / g.size)
        for g in gauges
        if (g.stage, g.step) == where and g.size > 0 and math.isfinite(g.error + g.limit)
    ]


def report(verdict: Verdict, finding: Finding | None) -> None:
    """Add a finding that no gauge measures, unless that tensor has its like at that stage."""
    if finding and all(other.subject != finding.subject for other in verdict.findings):
        verdict.findings.append(finding)
