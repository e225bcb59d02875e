"""LAMB (You et al., 2020), which torch does not have, with optional masks on the momentum."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import torch
from torch import Tensor


class Lamb(torch.optim.Optimizer):
    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        betas: tuple[float, float],
        eps: float,
        masks: Mapping[Tensor, Tensor],
    ) -> None:
        super().__init__(groups, {"betas": betas, "eps": eps})
        # Masks are a setting of the run, so they stay out of the state that is saved.
        self.masks = masks

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
        step = int(state["step"].add_(1))
        first = state["exp_avg"].lerp_(gradient, 1 - beta1)
        second = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - beta2)
        if weight in self.masks:
            first.mul_(self.masks[weight])
        direction = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + group["eps"])
        direction += group["weight_decay"] * weight
        norms = weight.norm(), direction.norm()
        trust = torch.where((norms[0] > 0) & (norms[1] > 0), norms[0] / norms[1], 1.0)
        weight.sub_(direction * (group["lr"] * trust))
