"""The optimizer on the device: its state and its arithmetic, in float32 but for a few casts."""

from __future__ import annotations

import math
from typing import Any, Iterator

import torch

from ._hyperparameters import DEVICE_NAMES, Hyperparameters
from ._types import Error, logger

_LOSS_SCALING = "lossScaling_FLOAT"


def _through(dtype: torch.dtype, value: torch.Tensor | float) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float32).to(dtype).float()


def _clipped(tensors: dict[str, torch.Tensor], limit: float) -> dict[str, torch.Tensor]:
    if limit == math.inf:
        return tensors
    norm = torch.stack([tensor.square().sum() for tensor in tensors.values()]).sum().sqrt()
    factor = limit / norm.clamp(min=limit)
    return {name: tensor * factor for name, tensor in tensors.items()}


def _trust_ratio(weight: torch.Tensor, step: torch.Tensor, max_weight_norm: float) -> float:
    weight_norm = min(weight.square().sum().sqrt().item(), max_weight_norm)
    step_norm = step.square().sum().sqrt().item()
    return weight_norm / step_norm if weight_norm and step_norm else 1.0


class DeviceOptimizer:
    """Turns summed, loss-scaled gradients into new weights."""

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        weights: dict[str, torch.Tensor],
        group_of: dict[str, int],
    ) -> None:
        self._compiled = hyperparameters
        self._group_of = {name: group_of.get(name) for name in weights}
        self.accumulator_type: torch.dtype = hyperparameters.fixed["accum_type"]
        self.set_hyperparameters(hyperparameters)
        fixed = hyperparameters.fixed
        self.state: dict[str, torch.Tensor] = {}
        for name, weight in weights.items():
            if hyperparameters.kind != "SGD":
                self._add_state("Accl1", name, weight, fixed["first_order_momentum_accum_type"])
                self._add_state("Accl2", name, weight, fixed["second_order_momentum_accum_type"])
                self.state[f"Step___{name}"] = torch.zeros((), dtype=torch.float32)
            elif self._values[name]["momentum"] or "momentum" in hyperparameters.variables:
                self._add_state("Accl1", name, weight, fixed["velocity_accum_type"])

    def _add_state(self, kind: str, name: str, weight: torch.Tensor, dtype: torch.dtype) -> None:
        self.state[f"{kind}___{name}"] = torch.zeros(weight.shape, dtype=dtype)

    def compiled_in(self) -> Any:
        """Return what tells this optimizer's executable from another's."""
        return self._compiled.compiled_in(), self._group_of

    def set_hyperparameters(self, new: Hyperparameters) -> None:
        """Take new values for the variables. Which group a weight is in stays as compiled."""
        new.check_can_replace(self._compiled)
        self.loss_scaling = new.loss_scaling
        self._values = {
            name: dict(new.defaults if group is None else new.groups[group])
            for name, group in self._group_of.items()
        }

    def _variables(self) -> Iterator[tuple[str, dict[str, float], str]]:
        for name, values in self._values.items():
            for field in values:
                if field in self._compiled.variables:
                    yield f"{DEVICE_NAMES[field]}___specific___{name}", values, field

    def read(self) -> dict[str, Any]:
        """Copy the state and the variable hyperparameters out."""
        scalars = {key: values[field] for key, values, field in self._variables()}
        scalars[_LOSS_SCALING] = self.loss_scaling
        return {
            "ipu_state": {key: tensor.clone() for key, tensor in self.state.items()},
            "ipu_param": {k: torch.tensor(v, dtype=torch.float32) for k, v in scalars.items()},
        }

    def write(self, saved: dict[str, Any]) -> None:
        """Copy in the state that ``read`` returned. Saved hyperparameters never get this far."""
        state = saved["ipu_state"]
        for key, tensor in self.state.items():
            if key not in state:
                logger.warning("The saved optimizer state has no %s, which stays as it is", key)
            elif (state[key].shape, state[key].dtype) != (tensor.shape, tensor.dtype):
                # PopTorch would copy the bytes regardless.
                raise Error(
                    f"The saved {key} is {state[key].dtype} {tuple(state[key].shape)}, "
                    f"but the device's is {tensor.dtype} {tuple(tensor.shape)}"
                )
        for key in self.state.keys() & state.keys():
            self.state[key].copy_(state[key])

    def updated(
        self, weights: dict[str, torch.Tensor], sums: dict[str, torch.Tensor], divisor: int
    ) -> dict[str, torch.Tensor]:
        """Advance the state, and return the new weights in float32. ``divisor`` makes a mean."""
        fixed = self._compiled.fixed
        limit = fixed.get("max_grad_norm", math.inf)
        if self._compiled.kind == "SGD":
            return self._sgd(weights, {n: t.float() for n, t in sums.items()}, divisor, limit)
        # PopART decides on a cast by the accumulator's type, even where there is no accumulator.
        moments = {fixed[f"{order}_order_momentum_accum_type"] for order in ("first", "second")}
        is_cast = self.accumulator_type == torch.float16 and moments == {torch.float32}
        types = {name: torch.float32 if is_cast else total.dtype for name, total in sums.items()}
        scale = divisor * self.loss_scaling
        unscaled = {name: _through(types[name], sums[name].float() / scale) for name in sums}
        gradients = {n: _through(types[n], g) for n, g in _clipped(unscaled, limit).items()}
        return {name: self._adam(name, weights[name], gradients[name]) for name in weights}

    def _blend(self, key: str, decay: float, share: float, term: torch.Tensor) -> torch.Tensor:
        stored = self.state[key]
        return stored.copy_(torch.add(stored.float() * decay, term, alpha=share)).float()

    def _adam(self, name: str, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        values = self._values[name]
        beta1, beta2 = values["beta1"], values["beta2"]
        count = self.state[f"Step___{name}"].add_(1).item()
        mean = self._blend(f"Accl1___{name}", beta1, 1 - beta1, gradient)
        square = self._blend(f"Accl2___{name}", beta2, 1 - beta2, gradient.square())
        if self._compiled.kind == "AdamW" or self._compiled.fixed["bias_correction"]:
            mean, square = mean / (1 - beta1**count), square / (1 - beta2**count)
        own, weight = weight.dtype, weight.float()
        decay = _through(own, _through(own, values["weight_decay"]) * weight)
        step = _through(own, _through(own, mean / (square.sqrt() + values["eps"])) + decay)
        rate = values["lr"]
        if self._compiled.kind == "LAMB":
            rate *= _trust_ratio(weight, step, values["max_weight_norm"])
        return torch.add(weight, step, alpha=-rate)

    def _sgd(
        self,
        weights: dict[str, torch.Tensor],
        sums: dict[str, torch.Tensor],
        divisor: int,
        limit: float,
    ) -> dict[str, torch.Tensor]:
        # The device clips whatever feeds the final subtraction: the raw sum without momentum, the
        # velocity with it. Both still carry the loss scale, so this is not torch's clipping.
        directions = dict(sums)
        for name, weight in weights.items():
            values, key = self._values[name], f"Accl1___{name}"
            if key in self.state:
                decay = values["weight_decay"] * self.loss_scaling
                gradient = torch.add(sums[name] / divisor, weight.float(), alpha=decay)
                momentum = values["momentum"]
                if "momentum" in self._compiled.variables:
                    momentum = _through(weight.dtype, momentum).item()
                velocity = self._blend(key, momentum, 1 - values["dampening"], gradient)
                if values["nesterov"]:
                    velocity = torch.add(gradient, velocity, alpha=momentum)
                directions[name] = velocity
        result = {}
        for name, direction in _clipped(directions, limit).items():
            values, step = self._values[name], direction / self.loss_scaling
            own, weight = weights[name].dtype, weights[name].float()
            if f"Accl1___{name}" not in self.state:
                share = 1 - values["dampening"]
                kept = _through(own, 1 - values["lr"] * share * values["weight_decay"])
                weight, step = _through(own, weight * kept), step / divisor * share
            result[name] = torch.add(weight, step, alpha=-values["lr"])
        return result
