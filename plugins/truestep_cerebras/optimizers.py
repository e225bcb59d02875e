"""The SDK's optimizers and schedulers for a spec, and how they differ from torch's."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

import truestep
from truestep import Numerics, RunSpec
from truestep_cerebras import defaults
from truestep_cerebras.sdk import cstorch


def numerics(spec: RunSpec) -> Numerics:
    is_lamb = spec.optimizer == "lamb"
    return Numerics(
        compute=spec.precision,
        autocast=spec.precision != "fp32",
        eps_before_correction=spec.optimizer == "adamw",
        lamb_bias_correction=not is_lamb,
        lamb_weight_norm_cap=10.0 if is_lamb else None,
        rate_factors=defaults.rate_factors(spec),
    )


def build_optimizer(model: nn.Module, spec: RunSpec) -> Any:
    if spec.variant("settings") == "default":
        return defaults.build_optimizer(model, spec)
    groups = truestep.parameter_groups(model, spec)
    for number, group in enumerate(groups):
        group["tags"] = f"group{number}"
    adam = {"betas": spec.betas, "eps": spec.eps}
    builders = {
        "sgd": partial(cstorch.optim.SGD, momentum=0.0),
        "momentum": partial(cstorch.optim.SGD, momentum=spec.momentum),
        "adamw": partial(cstorch.optim.AdamW, **adam),
        "lamb": partial(cstorch.optim.Lamb, **adam),
    }
    return spec.algorithm.pick(builders)(groups, lr=spec.rate)


def build_schedules(optimizer: Any, spec: RunSpec) -> list[Any]:
    """One to a group, since the SDK's schedulers take rates and not factors."""
    if spec.variant("scheduler"):
        return [defaults.build_schedule(optimizer, spec)]
    if spec.schedule == "constant":
        return []
    rates = [(group["lr"], list(group["tags"])) for group in optimizer.param_groups]
    return [_warm_up_and_decay(optimizer, spec, rate, tags) for rate, tags in rates]


def _warm_up_and_decay(optimizer: Any, spec: RunSpec, rate: float, tags: list[str]) -> Any:
    kinds, warmup = cstorch.optim.lr_scheduler, spec.warmup_steps
    last, decay = rate * spec.final_rate_factor, spec.total_steps - warmup
    parts = [kinds.CosineDecayLR(optimizer, rate, last, decay, param_group_tags=tags)]
    if not warmup:
        return parts[0]
    first = rate / (warmup + 1)
    parts.insert(0, kinds.LinearLR(optimizer, first, rate, warmup, param_group_tags=tags))
    return kinds.SequentialLR(optimizer, parts, [warmup], param_group_tags=tags)
