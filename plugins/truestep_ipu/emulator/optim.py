"""Host-side optimizers. They hold hyperparameters and saved state; the device does the updates."""

from __future__ import annotations

import inspect
import math
from typing import Any, Callable, ClassVar, Iterable

import torch

from ._types import Error, logger, require

__all__ = ["LAMB", "SGD", "AdamW", "Optimizer", "VariableAttributes"]

_ADAM_GROUP = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
_ADAM_GLOBAL = {
    "loss_scaling": 1.0,
    "bias_correction": True,
    "accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


def _torch_method(name: str) -> Any:
    # Recent versions wrap these in a decorator whose only effect here is to import dynamo.
    return inspect.unwrap(getattr(torch.optim.Optimizer, name))


class VariableAttributes:
    """Which hyperparameters may change after compilation. The others are compiled in."""

    def __init__(self, variable: Iterable[str], allowed: Iterable[str]) -> None:
        self._variable = set(variable)
        self._allowed = sorted(allowed)

    def isConstant(self, attr: str) -> bool:
        """Say whether ``attr`` is compiled in."""
        return attr not in self._variable

    def markAsVariable(self, attr: str) -> None:
        """Let ``attr`` change after compilation."""
        require(attr in self._allowed, f"{attr!r} is not one of {self._allowed}")
        self._variable.add(attr)

    def markAsConstant(self, attr: str) -> None:
        """Compile ``attr`` in."""
        require(attr in self._allowed, f"{attr!r} is not one of {self._allowed}")
        self._variable.discard(attr)


class Optimizer(torch.optim.Optimizer):
    """An argument left as ``None`` takes its default and is a constant; one given is a variable."""

    _group_defaults: ClassVar[dict[str, Any]]
    _global_defaults: ClassVar[dict[str, Any]]
    loss_scaling: float

    def __init__(self, arguments: dict[str, Any]) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        defaults = {name: given.get(name, value) for name, value in self._group_defaults.items()}
        for name, value in defaults.items():
            if isinstance(value, (int, float)) and value < 0:
                raise ValueError(f"{name} must not be negative, but is {value}")
        super().__init__(given["params"], defaults)
        for name, default in self._global_defaults.items():
            value = given.get(name, default)
            if name.endswith("accum_type"):
                require(value in (torch.float16, torch.float32), f"{name} cannot be {value!r}")
            setattr(self, name, value)
        self.variable_attrs = VariableAttributes(given, [*defaults, "loss_scaling"])
        self._saved: dict[str, Any] = {"ipu_state": None, "ipu_param": None}
        self._upload_pending = False
        # Set by the executor that uses this optimizer: refreshes ``_saved`` from the device.
        self._read_back: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._read_back is not None:
            self._read_back()
        own = {name: getattr(self, name) for name in (*self._global_defaults, "variable_attrs")}
        unlinked = {"_saved": self._saved, "_upload_pending": True, "_read_back": None}
        return {**super().__getstate__(), **own, **unlinked}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. It takes effect only before compilation."""
        _torch_method("add_param_group")(self, param_group)

    def step(self, closure: Any = None) -> Any:
        """Do nothing, since the device never fills ``.grad``. Updating on the host is refused."""
        if closure is not None or any(
            parameter.grad is not None
            for group in self.param_groups
            for parameter in group["params"]
        ):
            raise Error("Stepping on the host is not emulated: use a torch.optim optimizer there")

    def state_dict(self) -> dict[str, Any]:
        """Return torch's entries with ``ipu_state`` and ``ipu_param``, ``None`` until compiled."""
        if self._read_back is not None:
            self._read_back()
        return {**self._saved, **_torch_method("state_dict")(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the groups now, and the device's state before the next step."""
        if not self._saved.keys() <= state_dict.keys():
            raise RuntimeError("This is not an IPU optimizer's state: no ipu_state and ipu_param")
        on_host = {name: state_dict[name] for name in ("state", "param_groups")}
        _torch_method("load_state_dict")(self, on_host)
        self._saved = {name: state_dict[name] for name in self._saved}
        self._upload_pending = True


class SGD(Optimizer):
    """Stochastic gradient descent. Unlike torch's, it dampens from the first step."""

    _group_defaults: ClassVar[dict[str, Any]] = {
        "lr": None,
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
        "nesterov": False,
    }
    _global_defaults: ClassVar[dict[str, Any]] = {
        "loss_scaling": 1.0,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if use_combined_accum:
            raise Error("use_combined_accum=True is not emulated")
        if velocity_scaling is not None:
            logger.warning("velocity_scaling has no effect without use_combined_accum")
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs momentum and no dampening")
        super().__init__(locals())


class AdamW(Optimizer):
    """Adam with decoupled weight decay. As in PopTorch, it always corrects the bias."""

    _group_defaults: ClassVar[dict[str, Any]] = {**_ADAM_GROUP, "amsgrad": False}
    _global_defaults: ClassVar[dict[str, Any]] = {**_ADAM_GLOBAL, "max_grad_norm": math.inf}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(locals())


class LAMB(Optimizer):
    """AdamW's step, scaled for each tensor by the ratio of the weight's norm to the step's."""

    _group_defaults: ClassVar[dict[str, Any]] = {**_ADAM_GROUP, "max_weight_norm": 65500.0}
    _global_defaults: ClassVar[dict[str, Any]] = _ADAM_GLOBAL

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())
