"""How a target says what arithmetic it does."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Numerics:
    """A declaration changes the CPU models and is printed. It never changes the margin.

    Types are "fp32", "bf16" or "fp16".
    """

    storage: str = "fp32"
    """The type of the weights that `Trainer.weights` shows."""
    buffers: str = "fp32"
    buffers_per_replica: bool = False
    """Each rank evaluates with its own buffers, and not with rank 0's."""
    compute: str = "fp32"
    autocast: bool = False
    """Only some operations use `compute`, as under `torch.autocast`."""
    accumulation: str = "fp32"
    reduction: str = "fp32"
    clip_norm: str = "fp32"
    optimizer: str = "fp32"
    """The type of the optimizer's state and arithmetic."""
    stochastic_rounding: bool = False
    tf32: bool = False
    tanh_gelu: bool = False
    """Every GELU is the tanh approximation."""

    gradients_clipped: bool = False
    """`Trainer.gradients` shows them after clipping."""
    gradients_recombined: bool = False
    """The gradients shown were summed on the host, in another order than the optimizer's."""
    clip_eps: float = 1e-6
    """What is added to the norm before the clipping threshold is divided by it."""
    unused_get_zeros: bool = False
    """A tensor without a gradient is updated as if its gradient were zero."""
    eps_before_correction: bool = False
    """Adam adds eps before it corrects the second moment's bias."""
    lamb_bias_correction: bool = True
    lamb_weight_norm_cap: float | None = None
    rate_factors: tuple[float, ...] | None = None
    """What the stack's own scheduler documents for each update, in place of the spec's curve."""

    def describe(self) -> str:
        """What differs from plain PyTorch in fp32."""
        changed = [
            field.name
            if value is True or isinstance(value, (list, tuple))
            else f"{field.name}={value}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return ", ".join(changed) or "plain fp32"
