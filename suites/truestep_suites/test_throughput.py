"""How fast the target trains, in pytest-benchmark's tables and files."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Scope, Stopwatch, cases
from truestep_suites.matrix import left_alone
from truestep_suites.themes import themed


def timed(scope: Scope) -> list[RunSpec]:
    return [left_alone(scope, spec) for spec in themed(scope, "plain")]


@cases(timed)
def test_training_step(stopwatch: Stopwatch, spec: RunSpec) -> None:
    throughput = stopwatch.time(spec, warmup=2, rounds=10)
    assert throughput.samples_per_second > 0
