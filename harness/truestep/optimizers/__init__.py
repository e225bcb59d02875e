"""The optimizers that a `RunSpec` can name. Their rules are in `engine/oracles/rules.py`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Mapping, TypeVar

from truestep.errors import SetupError, unknown
from truestep.features import FEATURES

HYPERPARAMETERS = ("weight_decay", "momentum", "betas", "eps")
_Builder = TypeVar("_Builder")


@dataclass(frozen=True)
class Optimizer:
    """What can be known of an optimizer without torch."""

    name: str
    """What `RunSpec.optimizer` and case ids call it."""
    rule: str
    """`module:Class` of its `truestep.UpdateRule`, imported only in workers."""
    default_rate: float
    uses: tuple[str, ...] = ()
    """The fields of `RunSpec` that it reads besides the rate: any of `HYPERPARAMETERS`."""
    slots: tuple[str, ...] = ()
    """The state that it keeps for a tensor, as `Trainer.optimizer_state` names it."""
    momentum_slot: str = ""
    """The slot that momentum masks apply to, if any."""
    is_adaptive: bool = False
    """An element moves by about the rate, however small its gradient is."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise SetupError(
                f"optimizer name {self.name!r} must be lower-case letters, digits and '_'"
            )
        if not isinstance(self.rule, str) or not re.fullmatch(r"[\w.]+:\w+", self.rule):
            raise SetupError(f"the rule of {self.name} must be named as 'module:Class'")
        if not isinstance(self.default_rate, (int, float)) or not 0 < self.default_rate < math.inf:
            raise SetupError(f"the default rate of {self.name} must be a number above zero")
        for field, names in (("uses", self.uses), ("slots", self.slots)):
            if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
                raise SetupError(f"{field} of {self.name} must be a tuple of names, not {names!r}")
        for name in self.uses:
            if name not in HYPERPARAMETERS:
                raise unknown("hyperparameter", name, HYPERPARAMETERS)
        if self.momentum_slot and self.momentum_slot not in self.slots:
            raise unknown("slot", self.momentum_slot, self.slots)

    @property
    def feature(self) -> str | None:
        """What a configuration must list to run it; None for those that every target runs."""
        return None if self in (SGD, MOMENTUM, ADAMW) else self.name

    @property
    def is_plain_sgd(self) -> bool:
        """Its step is the rate times the gradient, and so shows the gradient."""
        return self == SGD

    def pick(self, builders: Mapping[str, _Builder]) -> _Builder:
        """Its entry in a trainer's table by name. A trainer without one must not run another."""
        if self.name not in builders:
            cure = f", or take {self.feature!r} out of its features" if self.feature else ""
            raise SetupError(
                f"this trainer cannot build the optimizer {self.name!r}, only "
                f"{', '.join(builders)}; add it to the trainer{cure}"
            )
        return builders[self.name]


def _adam(name: str, rule: str, rate: float) -> Optimizer:
    uses, slots = ("weight_decay", "betas", "eps"), ("exp_avg", "exp_avg_sq")
    return Optimizer(name, rule, rate, uses, slots, momentum_slot="exp_avg", is_adaptive=True)


SGD = Optimizer("sgd", "truestep.engine.oracles.rules:Sgd", 0.125)
MOMENTUM = Optimizer(
    "momentum",
    "truestep.engine.oracles.rules:Momentum",
    0.05,
    uses=("weight_decay", "momentum"),
    slots=("momentum_buffer",),
    momentum_slot="momentum_buffer",
)
ADAMW = _adam("adamw", "truestep.engine.oracles.rules:AdamW", 2e-3)
LAMB = _adam("lamb", "truestep.engine.oracles.rules:Lamb", 1e-2)
MUON = Optimizer(
    "muon",
    "truestep.engine.oracles.rules:Muon",
    1e-2,
    uses=HYPERPARAMETERS,
    slots=("momentum_buffer", "exp_avg", "exp_avg_sq"),
    is_adaptive=True,
)
ADAFACTOR = Optimizer(
    "adafactor",
    "truestep.engine.oracles.rules:Adafactor",
    2e-2,
    uses=("weight_decay",),
    slots=("row_var", "col_var", "variance"),
    is_adaptive=True,
)
GIVEN = Optimizer("given", "truestep.engine.oracles.given:OwnCode", 2e-3, is_adaptive=True)
"""The class that `RunSpec.optimizer_class` names, which is held to its own code in float64."""
BUILT_IN = (SGD, MOMENTUM, ADAMW, LAMB, MUON, ADAFACTOR, GIVEN)

# One table to a process, since a RunSpec holds only the name.
_known = {optimizer.name: optimizer for optimizer in BUILT_IN}


def named(name: str) -> Optimizer:
    if not isinstance(name, str) or name not in _known:
        raise SetupError(
            f"optimizer {name!r} is unknown; choose from {', '.join(_known)}, "
            "or load the plugin that adds it"
        )
    return _known[name]


def add(*optimizers: Optimizer) -> None:
    """Make them known in this process: all of them, or none. Adding one again does nothing."""
    known = dict(_known)
    for optimizer in optimizers:
        name = optimizer.name
        if name in (*FEATURES, "fp32") and name not in known:
            raise SetupError(f"there is already a feature named {name!r}; choose another name")
        if known.setdefault(name, optimizer) != optimizer:
            raise SetupError(f"there is already an optimizer named {name!r}; choose another name")
    _known.update(known)


def added() -> tuple[Optimizer, ...]:
    """Those that are not built in, which every worker must be told of."""
    return tuple(optimizer for optimizer in _known.values() if optimizer not in BUILT_IN)
