"""A benchmark over the nights: its figures, its levels, and the figure that counts."""

from __future__ import annotations

import math
import shlex
import statistics
from dataclasses import dataclass, field

from msgspec.structs import replace

from truestep.results.report import words
from truestep.results.storage.records import CaseRecord, Speed, TargetRecord
from truestep.results.units import figure, small_size


@dataclass(frozen=True)
class Point:
    night: int
    """The point's night, as an index into `Digest.nights`."""
    value: float
    level: float | None = None
    """The value of the point's level. None for an invalid figure, which belongs to no level."""


@dataclass(frozen=True)
class Shift:
    """A change of level. It began on `night`, or at least between `earliest` and `latest`."""

    night: int
    earliest: int
    latest: int
    ratio: float
    versions: tuple[str, ...]


@dataclass
class Trend:
    case: CaseRecord
    target: TargetRecord
    """The case and the target are as on the last night that measured the series."""
    state: str
    """The state: slower, suspect, invalid, faster, steady, new, absent; empty with no history."""
    points: list[Point] = field(default_factory=list)
    shifts: list[Shift] = field(default_factory=list)
    usual: float | None = None
    level: float | None = None
    noise: float | None = None
    fell: Shift | None = None
    drops: list[Shift] = field(default_factory=list)
    """Each change of level that is part of a standing slowdown."""
    accepted: str = ""
    is_absent: bool = False
    """Whether tonight did not measure the series. A slowdown stands all the same."""
    job: str = ""
    """The job that answers for the series, set only if that is another job."""
    rise: Trend | None = None
    """The trend of one over its peak memory, while that peak stands above its usual level."""

    @property
    def throughput(self) -> Speed:
        assert self.case.throughput is not None
        return self.case.throughput

    @property
    def counted(self) -> Speed:
        return counted(self.throughput)

    def measure_again(self, level: str | None) -> str:
        """The command that times one benchmark as a night does. Older nights kept no `rerun`."""
        target = self.target
        parts = ["truestep", "run", f"--target={target.name}", f"--truestep-case={self.case.id}"]
        parts += [f"--truestep-level={level}"] * bool(level)
        parts += [f"--target-option={key}={own}" for key, own in target.options.items() if own]
        return f"{self.case.rerun or shlex.join(parts)} --benchmark-only -n0"

    @property
    def loss(self) -> str:
        assert self.usual
        assert self.level
        figures = f"from {figure(self.usual)} to {figure(self.level)} samples/s"
        return f"{words.change(self.level / self.usual)}, {figures}"

    @property
    def memory_loss(self) -> str:
        assert self.rise
        usual, level = self.rise.usual, self.rise.level
        assert usual
        assert level
        whose = "the host's " * (self.rise.throughput.memory_of == "host")
        figures = f"from {small_size(round(1 / usual))} to {small_size(round(1 / level))}"
        return f"{whose}peak memory {words.change(usual / level)}, {figures}"


def counted(speed: Speed) -> Speed:
    """The speed that counts for a night.

    The first figure was singled out for being odd, so the median of later ones replaces it.
    """
    again = [value for value in speed.again or () if 0 < value < math.inf]
    if not again or not speed.samples_per_second:
        return speed
    median = statistics.median(again)
    ratio = median / speed.samples_per_second
    sweep = speed.sweep.copy() if speed.sweep else None
    if sweep:
        sweep.pop("speed", None)  # a ratio of two first figures
    return replace(
        speed,
        samples_per_second=median,
        tokens_per_second=speed.tokens_per_second and speed.tokens_per_second * ratio,
        step_seconds=speed.step_seconds and speed.step_seconds / ratio,
        spread=None,
        sweep=sweep,
    )
