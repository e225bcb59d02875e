"""How fast the target trains, in pytest-benchmark's tables and files."""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import Scope, Stopwatch, cases
from truestep_suites.matrix import left_alone, runnable
from truestep_suites.themes import themed

SWEPT = RunSpec("gpt_mini", optimizer="adamw", micro_batch=4)
TINY = {"gpt_mini": "gpt", "bert_base": "bert", "gpt2_base": "gpt2"}
"""The small model of each large one's kind, on which its settings are held against the CPU."""
_ROUNDS = {"bert_base": 5, "gpt2_base": 5}


def measure(stopwatch: Stopwatch, spec: RunSpec, baseline: RunSpec | None = None) -> None:
    small = spec.replace(workload=TINY.get(spec.workload, spec.workload))
    rounds = _ROUNDS.get(spec.workload, 10)
    stopwatch.time(spec, warmup=2, rounds=rounds, baseline=baseline, judged_as=small)


@cases(lambda scope: [left_alone(scope, spec) for spec in themed(scope, "plain")])
def test_training_step(stopwatch: Stopwatch, spec: RunSpec) -> None:
    measure(stopwatch, spec)


def sizes(scope: Scope) -> Iterator[RunSpec]:
    """The largest models take minutes on a CPU, so the first configuration that can takes them."""
    for workload in TINY if scope.level == "full" else ():
        spec = SWEPT if workload == SWEPT.workload else RunSpec(workload, optimizer="adamw")
        able = [s.name for s in scope.siblings() if s.can_run(s.shape(spec))]
        if scope.name in (able if spec is SWEPT else able[:1]):
            yield scope.shape(spec)


@cases(sizes)
def test_size(stopwatch: Stopwatch, spec: RunSpec) -> None:
    measure(stopwatch, spec)


def sweeps(scope: Scope) -> Iterator[tuple[RunSpec, RunSpec]]:
    """Each spec differs from its baseline in one setting."""
    own = [RunSpec(name, optimizer="adamw") for name in scope.chosen_workloads]
    for base in map(scope.shape, own or [SWEPT]) if scope.level == "full" else ():
        others = [
            base.replace(micro_batch=max(1, base.micro_batch // 2)),
            base.replace(micro_batch=base.micro_batch * 2),
            base.replace(precision="bf16"),
            base.replace(precision="fp16", loss_scaling="static"),
            base.replace(recompute=True),
        ]
        yield from ((other, base) for other in runnable(scope, others) if other != base)
        counts = {base.replicas, *(2**n for n in range(1, base.replicas.bit_length()))} - {1}
        yield from ((base.replace(replicas=n), base.replace(replicas=1)) for n in sorted(counts))


@cases(sweeps)
def test_sweep(stopwatch: Stopwatch, spec: RunSpec, other_spec: RunSpec) -> None:
    measure(stopwatch, spec, baseline=other_spec)
