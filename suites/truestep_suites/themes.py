"""The quick level's specs. Each packs several settings, since real faults need two or three."""

from __future__ import annotations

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
    """If so, a target that compiles runs it at the quick level, as the share `build_NAME`."""

    def fit(self, scope: Scope, workload: str | None = None) -> RunSpec:
        core = self.core.replace(workload=workload or self.core.workload)
        fits = all(scope.has_trait(core, trait) for trait in scope.config.workload_traits)
        if not (fits or workload) and scope.has_trait(core, "export"):
            core = core.replace(workload="gpt")  # the nearest model that is not transformers'
        if scope.config.spare_workload and not (workload or scope.can_run(scope.shape(core))):
            spare = core.replace(workload=scope.config.spare_workload)
            core = spare if scope.can_run(scope.shape(spare)) else core
        spec = scope.shape(core)
        for extra in (*self.extras, *(self.if_cheap if builds_are_cheap(scope) else ())):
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
    "plain": Theme(RunSpec("gpt"), (ACCUMULATION,)),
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
    "decoder": Theme(RunSpec("kernel_decoder", optimizer="adamw"), worth_a_build=False),
    "decoder_bf16": Theme(RunSpec("kernel_decoder", "bf16"), worth_a_build=False),
    "experts": Theme(RunSpec("kernel_experts"), worth_a_build=False),
    "vision": Theme(RunSpec("kernel_vision", optimizer="momentum"), worth_a_build=False),
    "dropout": Theme(
        RunSpec("gpt", optimizer="adamw", dropout=0.2), (ACCUMULATION, COSINE, RECOMPUTE)
    ),
    "sparse": Theme(RunSpec("gpt2", optimizer="adamw", sparsity=1, prune_after=2)),
    "momentum_mask": Theme(RunSpec("gpt", optimizer="lamb", momentum_mask=1), (GROUPS,)),
}
TELLING = Theme(RunSpec(optimizer="adamw", lr=1e-4), ({"accumulation": 2}, GROUPS, RECOMPUTE))
"""For a user's model that is too large for the other themes."""


def steps_for(spec: RunSpec) -> int:
    """Plain SGD carries nothing from step to step, so a few steps show all that it can do."""
    return 3 if spec.optimizer == "sgd" and spec.loss_scaling != "dynamic" else STEPS


def themed(scope: Scope, *names: str) -> list[RunSpec]:
    """The named themes as this configuration runs them, on the user's workloads if any."""
    small = [w for w in scope.chosen_workloads if scope.level == "full" or not scope.is_large(w)]
    workloads = small if scope.chosen_workloads else [None]
    return [THEMES[name].fit(scope, w) for name in names if _is_run(scope, name) for w in workloads]


def builds_are_cheap(scope: Scope) -> bool:
    return not scope.compiles or scope.level == "full"


def _is_run(scope: Scope, name: str) -> bool:
    """Where graphs take minutes to build, a configuration runs only the themes that it takes."""
    if builds_are_cheap(scope):
        return True
    # Only fp32 shows a small error, so no configuration goes without it.
    if name == "plain" and not (_is_run(scope, "everything") or _is_run(scope, "awkward")):
        return True
    return THEMES[name].worth_a_build and scope.takes(f"build_{name}")
