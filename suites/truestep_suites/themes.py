"""The quick level's specs. Each packs several settings, since real faults need two or three."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truestep import RunSpec
from truestep.testing import Scope

STEPS = 6
SAVE_AFTER = 3
BITING_CLIP, IDLE_CLIP = 0.05, 1000.0
_BELOW_THE_SCALED_NORM = {"clip": 150.0}
"""The unit-scaled GPT's gradient reaches this only while it still carries the loss scale."""

Settings = Mapping[str, Any]
ACCUMULATION: Settings = {"accumulation": 3}
COSINE: Settings = {"schedule": "cosine"}
GROUPS: Settings = {"groups": True}
RECOMPUTE: Settings = {"recompute": True}
SERIALIZATION: Settings = {"serialization": 2}
STATIC_SCALE: Settings = {"loss_scaling": "static"}
DYNAMIC_SCALE: Settings = {"loss_scaling": "dynamic", "overflow_step": 2}


@dataclass(frozen=True)
class Theme:
    core: RunSpec
    extras: tuple[Settings, ...] = ()
    """Each is added where the configuration can run it."""
    if_cheap: tuple[Settings, ...] = ()
    """Extras that are not worth another graph on a target that compiles."""
    worth_a_build: bool = True
    wants_replicas: bool = False

    def fit(self, scope: Scope, workload: str | None = None) -> RunSpec:
        core = self.core.replace(workload=workload or self.core.workload)
        fits = all(scope.has_trait(core, trait) for trait in scope.config.workload_traits)
        if not (fits or workload) and scope.has_trait(core, "export"):
            core = core.replace(workload="gpt")  # the nearest model that is not transformers'
        spec = scope.shape(core)
        is_cheap = not scope.compiles or scope.level == "full"
        for extra in (*self.extras, *(self.if_cheap if is_cheap else ())):
            if scope.can_run(wider := scope.shape(core.replace(**extra))):
                core, spec = core.replace(**extra), wider
        return spec


_CLIP, _LAMB = {"clip": BITING_CLIP}, {"optimizer": "lamb"}
THEMES = {
    "everything": Theme(
        RunSpec("bert", optimizer="adamw"),
        (ACCUMULATION, COSINE, GROUPS, _CLIP, RECOMPUTE, SERIALIZATION),
    ),
    # Adam and clipping both hide a gradient of the wrong size.
    "plain": Theme(RunSpec("gpt"), (ACCUMULATION,), wants_replicas=True),
    "awkward": Theme(
        RunSpec("awkward", optimizer="momentum"),
        (ACCUMULATION, GROUPS, {"clip": IDLE_CLIP}, SERIALIZATION),
        if_cheap=(RECOMPUTE,),
    ),
    "fp16": Theme(
        RunSpec("gpt_unit", "fp16", "adamw"),
        (ACCUMULATION, STATIC_SCALE, DYNAMIC_SCALE, COSINE, _LAMB, _BELOW_THE_SCALED_NORM),
    ),
    "bf16": Theme(RunSpec("gpt2", "bf16"), (ACCUMULATION, {"weighting": "tokens"})),
    "probe": Theme(
        RunSpec("probe", optimizer="adamw"),
        ({"precision": "bf16"}, COSINE, GROUPS),
        worth_a_build=False,
    ),
    "branching": Theme(RunSpec("branching", optimizer="adamw"), (_CLIP,), worth_a_build=False),
    "dropout": Theme(
        RunSpec("gpt", optimizer="adamw", dropout=0.2), (ACCUMULATION, COSINE, RECOMPUTE)
    ),
    "sparse": Theme(RunSpec("gpt2", optimizer="adamw", sparsity=1, prune_after=2)),
    "momentum_mask": Theme(RunSpec("gpt", optimizer="lamb", momentum_mask=1), (GROUPS,)),
}


def steps_for(spec: RunSpec) -> int:
    """Plain SGD carries nothing from step to step, so a few steps show all that it can do."""
    return 3 if spec.optimizer == "sgd" and spec.loss_scaling != "dynamic" else STEPS


def in_turn(scope: Scope, turn: int, *names: str) -> tuple[str, ...]:
    """The themes, if a secondary check on them falls to this configuration.

    At the quick level, a target with many configurations has them take turns, and one that hides
    its gradients leaves the largest theme to one that shows them.
    """
    if scope.level == "quick" and names[0] == "everything" and _sees_less(scope):
        return ()
    if scope.level == "full" or not scope.shares_checks:
        return names
    theme = THEMES[names[0]]
    able = [s for s in scope.siblings() if s.can_run(s.shape(theme.core))] or scope.siblings()
    return names if able[turn % len(able)].name == scope.name else ()


def _sees_less(scope: Scope) -> bool:
    shown_elsewhere = any(sibling.config.has("gradients") for sibling in scope.siblings())
    return shown_elsewhere and not scope.config.has("gradients")


def themed(scope: Scope, *names: str) -> list[RunSpec]:
    """The named themes as this configuration runs them, on the user's workloads if any."""
    ours = _assigned(scope) if scope.compiles and scope.level == "quick" else THEMES
    small = [w for w in scope.chosen_workloads if scope.level == "full" or not scope.is_large(w)]
    workloads = small if scope.chosen_workloads else [None]
    return [THEMES[name].fit(scope, w) for name in names if name in ours for w in workloads]


@functools.lru_cache(maxsize=64)
def _assigned(scope: Scope) -> list[str]:
    """Where graphs take minutes to build, each theme goes to the one configuration it suits."""
    siblings = scope.siblings()
    shares: dict[str, list[str]] = {sibling.name: [] for sibling in siblings}
    for name, theme in THEMES.items():
        suitability = {}
        for sibling in siblings:
            spec = theme.fit(sibling)
            replicas = theme.wants_replicas and spec.replicas > 1
            load = len(shares[sibling.name])
            suitability[sibling.name] = (sibling.can_run(spec), replicas, len(spec.needs()), -load)
        if theme.worth_a_build:
            shares[max(suitability, key=suitability.__getitem__)].append(name)
    ours = shares[scope.name]
    # Only fp32 shows a small error, so no configuration goes without it.
    return ours if {"everything", "plain", "awkward"} & set(ours) else [*ours, "plain"]
