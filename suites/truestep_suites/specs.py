"""The table's specs that are not themes."""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import Scope
from truestep_suites.matrix import runnable, some_pairs
from truestep_suites.rows import Source
from truestep_suites.themes import ACCUMULATION, COSINE, GROUPS, STATIC_SCALE, TELLING, Settings

_A3 = RunSpec("bert_text", optimizer="adamw", micro_batch=1, accumulation=10).replace(
    lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01
)
_ROWS_OF_A_LONG_RUN = 8
_BF16: Settings = {"precision": "bf16"}
_FP16: Settings = {"precision": "fp16", **STATIC_SCALE}
PLAIN = RunSpec("gpt_text", optimizer="adamw", lr=0.005, warmup_steps=20, total_steps=200)
UNIT_SCALED = PLAIN.replace(workload="gpt_unit_text", lr=0.1, weight_decay=0.003)
LONG_RUNS: dict[str, tuple[RunSpec, tuple[Settings, ...]]] = {
    "plain": (PLAIN, ()),
    "unit": (UNIT_SCALED, ()),
    "plain_16": (PLAIN, (_BF16, _FP16)),
    "unit_16": (UNIT_SCALED, (_FP16, _BF16)),
}
"""Each with the 16-bit precisions that it would take, the best first."""
_SWEPT = RunSpec("gpt_mini", optimizer="adamw", micro_batch=4)


def dropout_probe(scope: Scope) -> list[RunSpec]:
    """It shows the masks themselves."""
    probe = RunSpec("dropout_probe", dropout=0.2)
    probes = runnable(scope, (scope.shape(probe.replace(**more)) for more in (ACCUMULATION, {})))
    return [spec for spec in probes if spec.clip is None][:1]


def ragged(scope: Scope) -> list[RunSpec]:
    return [scope.shape(RunSpec("gpt_ragged"))] if scope.config.has("several_shapes") else []


def own_cases(scope: Scope) -> list[RunSpec]:
    """Those on the plain GPT are about the stack and not the model, so a user's takes its place."""
    config = scope.config
    specs = [*config.own_cases, *(config.own_cases_full if scope.level == "full" else ())]
    if scope.chosen_workloads:
        small = [name for name in scope.chosen_workloads if not scope.is_large(name)]
        specs = [s.replace(workload=name) for s in specs if s.workload == "gpt" for name in small]
    return runnable(scope, map(scope.shape, specs))


def bert_on_text(scope: Scope) -> list[RunSpec]:
    """Scenario A3, with and without recompute and a split embedding."""
    shaped = scope.shape(_A3, pinned=False)
    return [shaped.replace(recompute=on, serialization=n) for on in (True, False) for n in (2, 1)]


def richest_bert_on_text(scope: Scope) -> list[RunSpec]:
    return (runnable(scope, bert_on_text(scope)) or [_A3])[:1]


def sparse_pairs(scope: Scope) -> Iterator[RunSpec]:
    """Some of the pairs, with masks set alternately at the start and after two steps."""
    # Which a spec gets depends on its lot, so without lots it gets both, and a rerun finds it.
    target = scope.selection.target
    has_lots = target.shares_checks and any(c.name == scope.config.name for c in target.configs)
    for index, spec in enumerate(scope.dealt(some_pairs(scope))):
        # LAMB's step depends on the norm of weights and momentum that a mask may only hide.
        if spec.optimizer != "lamb":
            steps = (0, 2) if has_lots and not scope.has_shares else (index % 2 * 2,)
            yield from runnable(scope, (spec.replace(sparsity=1, prune_after=n) for n in steps))


def large_workloads(scope: Scope) -> list[RunSpec]:
    specs = [TELLING.fit(scope, name) for name in scope.chosen_workloads if scope.is_large(name)]
    # Recompute counts BatchNorm's statistics twice on most stacks, which the small models show.
    return [s.replace(recompute=False) if scope.has_trait(s, "buffers") else s for s in specs]


def fitted(scope: Scope, spec: RunSpec, *precisions: Settings) -> RunSpec:
    """A long run in the first of the precisions that can run, with the settings that can."""
    spread = scope.shape(spec, pinned=False)
    rows = _ROWS_OF_A_LONG_RUN // (spread.accumulation * spread.replicas)
    spec = spec.replace(micro_batch=max(1, rows))
    for choices in (precisions, [COSINE], [GROUPS]):
        options = (spec.replace(**settings) for settings in choices)
        spec = next((option for option in options if scope.can_run(scope.shape(option))), spec)
    return scope.shape(spec)


def long_run(name: str) -> Source:
    def choose(scope: Scope) -> list[RunSpec]:
        base, precisions = LONG_RUNS[name]
        spec = fitted(scope, base, *precisions)
        return [] if precisions and spec.precision == "fp32" else [spec]

    return choose


def small_benchmark(scope: Scope) -> list[RunSpec]:
    return runnable(scope, [scope.shape(_SWEPT)])


def large_benchmarks(scope: Scope) -> list[RunSpec]:
    specs = (RunSpec(name, optimizer="adamw") for name in ("bert_base", "gpt2_base"))
    return runnable(scope, map(scope.shape, specs))


def sweep_baselines(scope: Scope) -> list[RunSpec]:
    own = [RunSpec(name, optimizer="adamw") for name in scope.chosen_workloads]
    return [scope.shape(spec) for spec in own or [_SWEPT]]
