"""A snapshot of a host optimizer: all that ``setOptimizer`` sends to the device."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import torch

from . import optim
from ._types import Error, logger, require

# The hyperparameters that can be variables, and what the device calls them.
DEVICE_NAMES = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "momentum": "momentum",
    "dampening": "dampening",
    "beta1": "beta1",
    "beta2": "beta2",
    "eps": "eps",
    "max_weight_norm": "maxWeightNorm",
}


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """The optimizer's type and numbers at one moment, rounded to float32 as on the device."""

    kind: str
    # Settings of the whole optimizer that can never change, such as the clipping limit.
    fixed: dict[str, Any]
    loss_scaling: float
    # For parameters that are in no group.
    defaults: dict[str, float]
    groups: list[dict[str, float]]
    variables: frozenset[str]

    def compiled_in(self) -> dict[str, Any]:
        """Return everything that is part of the executable."""
        parts = {"the optimizer type": self.kind, "the number of groups": len(self.groups)}
        parts.update(self.fixed)
        tables = {f" of group {index}": group for index, group in enumerate(self.groups)}
        tables[""] = {"loss_scaling": self.loss_scaling, **self.defaults}
        for where, table in tables.items():
            for name, value in table.items():
                parts[name + where] = "a variable" if name in self.variables else value
        return parts

    def check_can_replace(self, compiled: Hyperparameters) -> None:
        """Refuse a change to anything that is part of the executable."""
        wanted = self.compiled_in()
        for name, value in compiled.compiled_in().items():
            if wanted[name] != value:
                raise Error(
                    f"Cannot change {name} from {value} to {wanted[name]}: it is compiled in"
                )


def _float32(name: str, value: Any) -> float:
    require(isinstance(value, numbers.Real), f"{name} must be a number, not {value!r}")
    return torch.tensor(float(value), dtype=torch.float32).item()


def _read_group(group: dict[str, Any], names: list[str]) -> dict[str, float]:
    values = {name: group[name] for name in names}
    if values.pop("amsgrad", False):
        raise ValueError("The IPU's AdamW has no amsgrad variant")
    if "betas" in values:
        betas = values.pop("betas")
        require(isinstance(betas, tuple) and len(betas) == 2, f"betas must be a tuple: {betas!r}")
        values["beta1"], values["beta2"] = betas
    return {name: _float32(name, value) for name, value in values.items()}


def snapshot(optimizer: torch.optim.Optimizer) -> Hyperparameters:
    """Read the optimizer's current settings."""
    kinds = [kind for kind in (optim.SGD, optim.AdamW, optim.LAMB) if isinstance(optimizer, kind)]
    if not kinds or not isinstance(optimizer, optim.Optimizer):
        raise Error(f"{type(optimizer)} is not emulated: use optim.SGD, optim.AdamW or optim.LAMB")
    if type(optimizer) is not kinds[0]:
        logger.warning("%s is a subclass, but its Python code will not run", type(optimizer))
    names = list(optimizer._group_defaults)
    variables = {
        name
        for name in (*DEVICE_NAMES, "loss_scaling")
        if not optimizer.variable_attrs.isConstant("betas" if name.startswith("beta") else name)
    }
    fixed = {name: getattr(optimizer, name) for name in optimizer._global_defaults}
    loss_scaling = _float32("loss_scaling", fixed.pop("loss_scaling"))
    return Hyperparameters(
        kind=kinds[0].__name__,
        fixed=fixed,
        loss_scaling=loss_scaling,
        defaults=_read_group(optimizer.defaults, names),
        groups=[_read_group(group, names) for group in optimizer.param_groups],
        variables=frozenset(variables),
    )
