"""fp16 on the CPU before torch 2.3, which has neither its autocast nor a gradient scaler there."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

NOTICE = "this torch has no fp16 there, so the plugin rounds products to fp16 and scales the loss"

_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
}


def is_needed(device: torch.device) -> bool:
    return device.type == "cpu" and not hasattr(torch.amp, "GradScaler")


def _rounded(value: Any) -> Any:
    # Autograd rounds the gradient at the same casts, so it underflows and overflows as in fp16.
    is_float = isinstance(value, Tensor) and value.dtype == torch.float32
    return value.half().float() if is_float else value


class RoundedProducts(TorchFunctionMode):
    """Stands in for autocast: products take and give fp16 values, held in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        kwargs = {name: _rounded(value) for name, value in (kwargs or {}).items()}
        return _rounded(func(*map(_rounded, args), **kwargs))


class Scaler:
    """What the trainer uses of `torch.amp.GradScaler`, by the same rules."""

    def __init__(self, init_scale: float, growth_interval: int, enabled: bool) -> None:
        self._scale = init_scale if enabled else 1.0
        self._interval, self._enabled = growth_interval, enabled
        self._good_steps, self._overflowed = 0, False

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self._scale

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if self._enabled:
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            gradients = [p.grad.div_(self._scale) for p in parameters if p.grad is not None]
            self._overflowed = not all(gradient.isfinite().all() for gradient in gradients)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._overflowed:
            optimizer.step()

    def update(self) -> None:
        if self._overflowed:
            self._scale, self._good_steps = self._scale / 2, 0
        elif self._enabled:
            self._good_steps += 1
            if self._good_steps == self._interval:
                self._scale, self._good_steps = self._scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "_growth_tracker": self._good_steps} if self._enabled else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._enabled:
            self._scale, self._good_steps = state["scale"], state["_growth_tracker"]
