"""The SDK's optimizers and schedulers, with every optional argument left out."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from truestep import RunSpec
from truestep_cerebras.sdk import cstorch

_UPDATES, _LENGTH, _END = 32, 4, 0.25


def build_optimizer(model: nn.Module, spec: RunSpec) -> Any:
    builders = {
        "sgd": partial(cstorch.optim.SGD, lr=spec.rate),
        "adamw": cstorch.optim.AdamW,
        "lamb": cstorch.optim.Lamb,
    }
    return spec.algorithm.pick(builders)([p for p in model.parameters() if p.requires_grad])


def build_schedule(optimizer: Any, spec: RunSpec) -> Any:
    kinds = cstorch.optim.lr_scheduler
    if spec.variant("scheduler") == "PolynomialLR":
        return kinds.PolynomialLR(optimizer, spec.rate, spec.rate * _END, _LENGTH)
    return kinds.ExponentialLR(optimizer, spec.rate, _LENGTH, _END)


def rate_factors(spec: RunSpec) -> tuple[float, ...] | None:
    """The documented curves: a power of 1 with no cycle, and a decay with no stairs."""
    shares = [done / _LENGTH for done in range(_UPDATES)]
    return {
        "PolynomialLR": tuple(1 - (1 - _END) * min(1, share) for share in shares),
        "ExponentialLR": tuple(_END**share for share in shares),
    }.get(spec.variant("scheduler"))
