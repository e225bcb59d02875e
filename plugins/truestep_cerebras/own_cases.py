"""The cases that leave the SDK's optimizers and schedulers to the defaults that it documents."""

from __future__ import annotations

from truestep import RunSpec

# Lamb's eps is that of its documented signature. The text beneath that says 1e-8.
_DEFAULTS = RunSpec("probe", lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0)
_SGD, _ADAMW, _LAMB = (
    _DEFAULTS.replace(optimizer=name).with_variant("settings", "default")
    for name in ("sgd", "adamw", "lamb")
)
_POLYNOMIAL, _EXPONENTIAL = (
    RunSpec("probe").with_variant("scheduler", name) for name in ("PolynomialLR", "ExponentialLR")
)

QUICK = (_ADAMW, _POLYNOMIAL)
FULL = (_SGD, _LAMB, _EXPONENTIAL)
