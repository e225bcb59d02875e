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
    """The type of the floating-point buffers."""
    buffers_per_replica: bool = False
    """Each rank evaluates with its own buffers, and not with rank 0's."""
    compute: str = "fp32"
    """The type of the forward and the backward pass."""
    autocast: bool = False
    """Only some operations use `compute`, as under `torch.autocast`."""
    accumulation: str = "fp32"
    """The type in which the micro-batches' gradients are summed."""
    reduction: str = "fp32"
    """The type in which the replicas' gradients are averaged."""
    clip_norm: str = "fp32"
    """The type of the gradient's norm."""
    optimizer: str = "fp32"
    """The type of the optimizer's state and arithmetic."""
    stochastic_rounding: bool = False
    """A 16-bit weight is rounded up or down at random."""
    tf32: bool = False
    """Products of float32 round their inputs to 10 bits."""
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
    """LAMB corrects its moments' bias, as Adam does."""
    lamb_weight_norm_cap: float | None = None
    """LAMB takes a weight's norm as at most this."""
    rate_factors: tuple[float, ...] | None = None
    """What the stack's own scheduler documents for each update, in place of the spec's curve."""
    betas: tuple[tuple[float, float], ...] | None = None
    """The same for Adam's betas, where it moves them too."""
    muon_skips: tuple[str, ...] = ()
    """Muon leaves a matrix to AdamW if its name has one of these words."""
    muon_as_published: bool = False
    """As in its authors' code, Muon takes convolutions too, and adds its eps to the norm."""
    adam_step: str = "fp32"
    """The type in which AdamW and LAMB add the decay to their step, before the rate applies."""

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
