"""How fast the target trains, in pytest-benchmark's tables and files."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Stopwatch
from truestep_suites.table import from_table

TINY = {"gpt_mini": "gpt", "bert_base": "bert", "gpt2_base": "gpt2"}
"""The small model of each large one's kind, on which its settings are held against the CPU."""
_ROUNDS = {"bert_base": 5, "gpt2_base": 5}


def measure(stopwatch: Stopwatch, spec: RunSpec, baseline: RunSpec | None = None) -> None:
    small = spec.replace(workload=TINY.get(spec.workload, spec.workload))
    rounds = _ROUNDS.get(spec.workload, 10)
    stopwatch.time(spec, warmup=2, rounds=rounds, baseline=baseline, judged_as=small)


@from_table
def test_training_step(stopwatch: Stopwatch, spec: RunSpec) -> None:
    measure(stopwatch, spec)


@from_table
def test_size(stopwatch: Stopwatch, spec: RunSpec) -> None:
    measure(stopwatch, spec)


@from_table
def test_sweep(stopwatch: Stopwatch, spec: RunSpec, other_spec: RunSpec) -> None:
    measure(stopwatch, spec, baseline=other_spec)
