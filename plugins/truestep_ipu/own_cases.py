"""The cases that leave PopTorch's optimizers to the defaults that its reference states."""

from __future__ import annotations

from truestep import RunSpec

_DEFAULTS = RunSpec("probe", lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2)
# Each is a graph of its own, which takes minutes to build, so none is at the quick level.
FULL = tuple(
    _DEFAULTS.replace(optimizer=name).with_variant("settings", "default")
    for name in ("sgd", "adamw", "lamb")
)
