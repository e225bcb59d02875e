"""Specs that cover a configuration's settings: all pairs of them, and the target's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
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
    themed,
)

WORKLOADS = ("gpt", "bert", "gpt2", "gpt_unit", "awkward", "branching", "probe")
_FP16 = {"precision": "fp16"}
_AXES: tuple[Sequence[Settings], ...] = (
    ({}, {"precision": "bf16"}, {**_FP16, **STATIC_SCALE}, {**_FP16, **DYNAMIC_SCALE}),
    [{"optimizer": name} for name in ("sgd", "momentum", "adamw", "lamb")],
    ({}, {"clip": BITING_CLIP}, {"clip": IDLE_CLIP}),
    *(({}, on) for on in (COSINE, GROUPS, ACCUMULATION, RECOMPUTE, SERIALIZATION)),
    ({}, {"weighting": "tokens"}),
)


def pairs(scope: Scope) -> list[RunSpec]:
    """Few specs that between them hold every pair of settings."""
    return list(_all_pairs(scope))


def some_pairs(scope: Scope) -> list[RunSpec]:
    """A fifth of those, for a secondary check."""
    return pairs(scope)[::5]


def variants(*themes: str) -> Callable[[Scope], list[RunSpec]]:
    return lambda scope: variant_specs(scope, *themes)


def variant_specs(scope: Scope, *themes: str) -> list[RunSpec]:
    """The themes with the target's own settings, several to a spec, until each has been used.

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
    plain, variants = RunSpec(), list(scope.config.variants.items())

    @functools.cache
    def without_variants(row: pairwise.Row) -> RunSpec:
        settings = {key: value for axis, i in zip(axes, row) for key, value in axis[i].items()}
        return scope.shape(plain.replace(**settings))

    def spec_of(row: pairwise.Row) -> RunSpec:
        spec = without_variants(row[: len(axes)])
        own = [(name, values[i]) for (name, values), i in zip(variants, row[len(axes) :]) if i]
        is_free = own and "variants" not in scope.config.fixed
        return spec.replace(variants=tuple(sorted(own))) if is_free else spec

    @functools.cache
    def allowed(row: pairwise.Row) -> bool:
        spec = spec_of(row)
        weighs_the_same = spec.weighting == "tokens" and not scope.has_trait(spec, "padding")
        return not weighs_the_same and scope.can_run(spec)

    sizes = [len(axis) for axis in axes] + [len(values) for _, values in variants]
    return [spec_of(row) for row in pairwise.cover(sizes, allowed)]
