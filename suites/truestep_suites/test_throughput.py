"""How fast the target trains, in pytest-benchmark's tables and files."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Stopwatch, cases
from truestep_suites.themes import themed


@cases(lambda scope: themed(scope, "plain"))
def test_training_step(stopwatch: Stopwatch, spec: RunSpec) -> None:
    throughput = stopwatch.time(spec, warmup=2, rounds=10)
    assert throughput.samples_per_second > 0
