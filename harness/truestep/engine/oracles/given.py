"""The rule of an optimizer that truestep has none for: its own class, run in float64."""

from __future__ import annotations

import functools
from typing import Any, Mapping

import torch
from torch import Tensor

from truestep.engine.measure.floors import distance, norm
from truestep.engine.oracles.rules import Hyperparameters, UpdateRule
from truestep.errors import Unsupported
from truestep.spec import RunSpec
from truestep.toolkit import given_optimizer

_MOST_ROUNDING = 1e-3
_SIZE_OF_A_WEIGHT = 0.02


class OwnCode(UpdateRule):
    spec: RunSpec
    is_right_in_float32: bool
    """Whether the class is right in float32.

    If not, the twin runs in float64 too, or the class's fault would pass as its rounding.
    """
    _optimizer: Any = None

    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        if self._optimizer is None:
            dtype = weight.dtype if self.is_right_in_float32 else torch.float64
            self._weight = weight.to(dtype, copy=True).requires_grad_()
            self._optimizer = given_optimizer(self.spec, [{"params": [self._weight]}])
        self._weight.detach().copy_(weight)
        self._weight.grad = gradient.to(self._weight.dtype, copy=True)
        self._optimizer.param_groups[0]["lr"] = group.rate
        self._optimizer.step()
        for slot, value in _tensors(self._optimizer.state.get(self._weight, {})).items():
            if value.ndim:
                self.store(slot, value.to(weight.dtype, copy=True))
        return self._weight.detach().to(weight.dtype, copy=True)


def _tensors(state: Mapping[str, object]) -> dict[str, Tensor]:
    return {slot: value for slot, value in state.items() if isinstance(value, Tensor)}


@functools.lru_cache(maxsize=8)
def rule_for(spec: RunSpec) -> type[UpdateRule]:
    if reason := _obstacle(spec):
        raise Unsupported(f"{spec.optimizer_class} cannot be run in float64, since {reason}")
    wide, narrow = (_trial(spec, 1, dtype)[0] for dtype in (torch.float64, torch.float32))
    is_right = distance(narrow, wide) <= _MOST_ROUNDING * norm(wide)
    return type("OwnCode", (OwnCode,), {"spec": spec, "is_right_in_float32": is_right})


def _obstacle(spec: RunSpec) -> str:
    try:
        (alone, state), (again, _), (beside, _) = (_trial(spec, count) for count in (1, 1, 2))
    except Exception as error:
        return f"it then raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if any(value.numel() > 1 and value.dtype != alone.dtype for value in _tensors(state).values()):
        return "it keeps its state in a narrower type"
    if not torch.equal(alone, again):
        return "it draws random numbers"
    return "" if torch.equal(alone, beside) else "it moves each tensor by what the others hold"


def _trial(
    spec: RunSpec, count: int, dtype: torch.dtype = torch.float64
) -> tuple[Tensor, Mapping[str, object]]:
    """How far a few steps move the first of so many tensors, and its state."""
    generators = [torch.Generator().manual_seed(seed) for seed in range(count)]

    def drawn() -> list[Tensor]:  # large enough for a class that narrows only large tensors
        return [torch.randn(72, 64, generator=each).to(dtype) for each in generators]

    weights = [weight.mul_(_SIZE_OF_A_WEIGHT).requires_grad_() for weight in drawn()]
    start = weights[0].detach().clone()
    optimizer = given_optimizer(spec, [{"params": weights}])
    for _ in range(3):
        for weight, gradient in zip(weights, drawn()):
            weight.grad = gradient
        optimizer.step()
    return weights[0].detach() - start, optimizer.state.get(weights[0], {})
