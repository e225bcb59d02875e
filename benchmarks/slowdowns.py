"""Does the detector find slowdowns, and does it cry wolf? Simulated series, night by night.

    python benchmarks/slowdowns.py [--seed 2027] [--series 1000]

Each measurement has 2% noise, and 5% of them are outliers. A drop follows 30 healthy nights.
False alarms are counted over nights 31 to 50 and scaled to 200 series; an alarm that lasts counts
once. The detector's constants were chosen on seeds below 100. The exit status is 1 if a row
marked "required" has over 1 false alarm or finds under 95%.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
import sys
from dataclasses import dataclass

from truestep.results.nightly import detect

NOISE, OUTLIERS, HEALTHY = 0.02, 0.05, 30


@dataclass(frozen=True)
class World:
    name: str
    required: bool = False
    fast_outliers: float = 0.0
    shared: float = 0.0
    """The share of the variance that all measurements of a night have in common."""
    memory: float = 0.0
    """The correlation of that share from one night to the next."""
    measures_again: bool = True


WORLDS = [
    World("outliers 10-30% slow", required=True),
    World("outliers 10-30% slow or fast", required=True, fast_outliers=0.5),
    World("half of the variance shared by a night", shared=0.5),
    World("the same, correlated 0.5 between nights", shared=0.5, memory=0.5),
    World("all of the variance shared by a night", shared=1.0),
    World("nothing measured again", measures_again=False),
]


class Series:
    """What `truestep nightly` does to one series, without the files and the processes."""

    def __init__(self, world: World, rng: random.Random) -> None:
        self.world, self.rng = world, rng
        self.values: list[float] = []
        self.confirmed: list[int] = []
        self.weather = rng.gauss(0, 1)
        self.reading: detect.Reading | None = None
        self.measurements = 0

    def measure(self, level: float) -> float:
        world, rng = self.world, self.rng
        self.measurements += 1
        own = math.sqrt(1 - world.shared) * rng.gauss(0, 1)
        value = level * (1 + NOISE * (math.sqrt(world.shared) * self.weather + own))
        if rng.random() < OUTLIERS:
            value *= 1 + rng.uniform(0.1, 0.3) * (1 if rng.random() < world.fast_outliers else -1)
        return value

    def night(self, level: float = 1.0) -> detect.Level | None:
        memory = self.world.memory
        self.weather = memory * self.weather + math.sqrt(1 - memory**2) * self.rng.gauss(0, 1)
        first, again = self.measure(level), []
        if self.reading and self.world.measures_again:
            while (is_confirmed := self.reading.confirms(first, again)) is None:
                again.append(self.measure(level))
            if is_confirmed:
                self.confirmed.append(len(self.values))
        self.values.append(statistics.median(again or [first]))  # as digest.counted does
        self.reading = detect.read(self.values, self.confirmed)
        return self.reading.fell

    def fork(self) -> Series:
        twin = Series(self.world, self.rng)
        twin.values, twin.confirmed = [*self.values], [*self.confirmed]
        twin.weather, twin.reading = self.weather, self.reading
        return twin


def simulate(world: World, seed: int, count: int) -> dict[str, float]:
    rng = random.Random(f"{seed} {world.name}")
    totals = dict.fromkeys(("young", "false", "small", "placed", "large", "again"), 0.0)
    for _ in range(count):
        series = Series(world, rng)
        alarms = [series.night() for _ in range(HEALTHY)]
        small, large = series.fork(), series.fork()
        alarms += [series.night() for _ in range(20)]
        new = [bool(now and not before) for before, now in zip([None, *alarms], alarms)]
        totals["young"] += sum(new[:HEALTHY]) * 200 * 20 / HEALTHY
        totals["false"] += sum(new[HEALTHY:]) * 200
        totals["again"] += 100 * (series.measurements / len(alarms) - 1)
        fell = [small.night(0.95) for _ in range(10)][-1]
        totals["small"] += 100 * bool(fell)
        totals["placed"] += 100 * bool(fell and abs(fell.start - HEALTHY) <= 1)
        totals["large"] += 100 * bool(large.night(0.9))
    return {name: total / count for name, total in totals.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=len(WORLDS), help="only the first N rows")
    arguments = parser.parse_args()
    print(
        "| Noise | False alarms | The same, nights 1 to 30 | 5% drop, ten nights old "
        "| and dated within a night | 10% drop, last night | Extra measurements |\n"
        + "|---" * 7
        + "|"
    )
    status = 0
    for world in WORLDS[: arguments.rows]:
        row = simulate(world, arguments.seed, arguments.series)
        shares = " | ".join(f"{row[name]:.1f}%" for name in ("small", "placed", "large", "again"))
        name = world.name + " (required)" * world.required
        print(f"| {name} | {row['false']:.1f} | {row['young']:.1f} | {shares} |", flush=True)
        status |= world.required and (row["false"] > 1 or min(row["small"], row["large"]) < 95)
    return status


if __name__ == "__main__":
    sys.exit(main())
