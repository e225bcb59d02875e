"""Which specs each level runs on a configuration."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from truestep import RunSpec
from truestep.testing import Scope
from truestep_suites import pairwise
from truestep_suites.themes import (
    ACCUMULATION,
    BITING_CLIP,
    COSINE,
    DYNAMIC_SCALE,
    GROUPS,
    IDLE_CLIP,
    RECOMPUTE,
    SERIALIZATION,
    STATIC_SCALE,
    Settings,
    in_turn,
    themed,
)

WORKLOADS = ("gpt", "bert", "gpt2", "gpt_unit", "awkward", "branching", "probe")
AGAINST_THE_CPU = ("everything", "plain", "awkward", "fp16", "bf16", "probe", "branching")
_FP16 = {"precision": "fp16"}
_AXES: tuple[Sequence[Settings], ...] = (
    ({}, {"precision": "bf16"}, {**_FP16, **STATIC_SCALE}, {**_FP16, **DYNAMIC_SCALE}),
    [{"optimizer": name} for name in ("sgd", "momentum", "adamw", "lamb")],
    ({}, {"clip": BITING_CLIP}, {"clip": IDLE_CLIP}),
    *(({}, on) for on in (COSINE, GROUPS, ACCUMULATION, RECOMPUTE, SERIALIZATION)),
    ({}, {"weighting": "tokens"}),
)


def specs(scope: Scope, *themes: str) -> list[RunSpec]:
    """The named themes; at the full level also every pair of settings."""
    return themed(scope, *themes) + (_all_pairs(scope) if scope.level == "full" else [])


def some_specs(scope: Scope, *themes: str) -> list[RunSpec]:
    """The named themes; at the full level also a sample of the pairs, for a secondary check."""
    return themed(scope, *themes) + sample(scope, specs(scope), 5)


def sample(scope: Scope, candidates: Sequence[RunSpec], stride: int) -> list[RunSpec]:
    """Every `stride`th; where a target has many configurations, they share those out."""
    chosen, names = list(candidates[::stride]), [sibling.name for sibling in scope.siblings()]
    return chosen[names.index(scope.name) :: len(names)] if scope.shares_checks else chosen


def at_full(scope: Scope, *themes: str) -> tuple[str, ...]:
    return themes if scope.level == "full" else ()


def training_specs(scope: Scope) -> list[RunSpec]:
    """Every spec whose steps are judged against the CPU."""
    # The largest theme is slow, so of many configurations only three repeat it for a variant.
    turns = (in_turn(scope, turn, "everything") for turn in (2, 3, -1))
    largest = next(filter(None, turns), ())
    return specs(scope, *AGAINST_THE_CPU) + variant_specs(scope, "plain", "bf16", *largest)


def variant_specs(scope: Scope, *themes: str) -> list[RunSpec]:
    """The themes with the target's own settings, several to a spec, until each has had a turn.

    A setting that an earlier theme has taken is not repeated at the quick level.
    """
    is_quick = scope.level == "quick"
    settings = [
        (name, value)
        for name, values in scope.config.variants.items()
        for value in values[1:]
        if not (is_quick and (scope.compiles or name in scope.config.full_only))
    ]
    found: list[RunSpec] = []
    for base in runnable(scope, themed(scope, *themes)):
        taken = {setting for spec in found for setting in spec.variants if is_quick}
        waiting = [setting for setting in settings if setting not in taken]
        while (spec := _packed(scope, base, waiting)) != base:
            found.append(spec)
            waiting = [setting for setting in waiting if setting not in spec.variants]
    return found


def _packed(scope: Scope, spec: RunSpec, settings: Sequence[tuple[str, str]]) -> RunSpec:
    for name, value in settings:
        if not spec.variant(name) and scope.can_run(spec.with_variant(name, value)):
            spec = spec.with_variant(name, value)
    return spec


def runnable(scope: Scope, candidates: Iterable[RunSpec]) -> list[RunSpec]:
    return [spec for spec in candidates if scope.can_run(spec)]


def left_alone(scope: Scope, spec: RunSpec) -> RunSpec:
    """`spec` as it runs when nobody looks: several steps to a call, where the target can."""
    several = spec.replace(device_iterations=2)
    return several if scope.can_run(several) else spec


def changed(scope: Scope, spec: RunSpec, **changes: Any) -> RunSpec:
    """`spec` with the changes, less any of the target's own settings that no longer apply."""
    other = spec.replace(**changes, variants=())
    for name, value in spec.variants:
        if scope.can_run(other.with_variant(name, value)):
            other = other.with_variant(name, value)
    return other


@functools.lru_cache(maxsize=64)
def _all_pairs(scope: Scope) -> list[RunSpec]:
    workloads = [{"workload": name} for name in scope.chosen_workloads or WORKLOADS]
    axes = (workloads, *_AXES)
    variants = list(scope.config.variants.items())

    def spec_of(row: pairwise.Row) -> RunSpec:
        settings = {key: value for axis, i in zip(axes, row) for key, value in axis[i].items()}
        own = [(name, values[i]) for (name, values), i in zip(variants, row[len(axes) :]) if i]
        return scope.shape(RunSpec(**settings, variants=tuple(sorted(own))))

    @functools.cache
    def allowed(row: pairwise.Row) -> bool:
        spec = spec_of(row)
        weighs_the_same = spec.weighting == "tokens" and not scope.has_trait(spec, "padding")
        return not weighs_the_same and scope.can_run(spec)

    sizes = [len(axis) for axis in axes] + [len(values) for _, values in variants]
    return [spec_of(row) for row in pairwise.cover(sizes, allowed)]
