"""What to train: everything that a target and the CPU must agree on."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from truestep import optimizers
from truestep.errors import SetupError

PRECISIONS = ("fp32", "bf16", "fp16")
_CHOICES = {
    "precision": PRECISIONS,
    "schedule": ("constant", "cosine"),
    "weighting": ("equal", "tokens"),
    "loss_scaling": ("none", "static", "dynamic"),
}
MOST_ROWS = 65_536
MOST_ACCUMULATION = 4096
"""The bounds of the user's options. A spec's are wider, since checks double and resplit a batch."""
_COUNTS = {
    "micro_batch": 4 * MOST_ROWS,
    "accumulation": 4 * MOST_ROWS,
    "replicas": 1024,
    "serialization": 4096,
    "device_iterations": 4096,
}


@dataclass(frozen=True)
class RunSpec:
    """One training set-up.

    Hyperparameters default to values that no library has as its own, so a stack that drops one
    is caught.
    """

    workload: str = "bert"
    precision: str = "fp32"

    optimizer: str = "sgd"
    """`sgd` is plain. `momentum` is SGD with momentum and L2 decay. Plugins can add names."""
    lr: float | None = None
    """None picks a rate that suits the optimizer; `rate` is the value in force."""
    betas: tuple[float, float] = (0.85, 0.97)
    eps: float = 3e-6
    momentum: float = 0.8
    weight_decay: float = 0.05
    schedule: str = "constant"
    warmup_steps: int = 2
    total_steps: int = 12
    final_rate_factor: float = 0.1
    groups: bool = False
    """Vectors get half the rate and no decay."""
    clip: float | None = None

    micro_batch: int = 2
    accumulation: int = 1
    replicas: int = 1
    weighting: str = "equal"
    device_iterations: int = 1

    loss_scaling: str = "none"
    loss_scale: float = 256.0
    scale_growth_steps: int = 2
    overflow_step: int | None = None
    """The step whose batch makes every fp16 gradient overflow."""

    recompute: bool = False
    serialization: int = 1
    dropout: float = 0.0

    momentum_mask: int | None = None
    """The seed of masks on the optimizer's momentum."""
    sparsity: int | None = None
    """The seed of masks on the weights."""
    prune_after: int = 0
    """How many steps are taken before the weight masks are set."""

    seed: int = 0
    weights_seed: int = 0
    variants: tuple[tuple[str, str], ...] = ()
    """Values of the settings that only this target has: see `Config.variants`."""
    one_shape: bool = False
    """Of a workload whose batches have several shapes, only one is drawn: see `shape`."""
    model_ranks: int = 0
    """Over how many ranks one replica is split, if not over as many as the run has."""
    optimizer_class: str = ""
    """For the optimizer `given`: `module:Class`, or `FILE.py:Class`."""
    optimizer_arguments: str = "{}"
    """Its keyword arguments but for the rate, in JSON."""
    shape: int = 0
    """With `one_shape`, the index of a batch that has that shape. The first has the commonest."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise SetupError(
                    f"{name} {getattr(self, name)!r} is unknown; choose from {', '.join(choices)}"
                )
        optimizers.named(self.optimizer)
        for name, most in _COUNTS.items():
            if not 1 <= (count := getattr(self, name)) <= most:
                raise SetupError(f"{name} is {count}; it must be 1 or more, and at most {most}")

    def replace(self, **changes: Any) -> RunSpec:
        if not changes.keys() <= vars(self).keys():
            return dataclasses.replace(self, **changes)  # which names the unknown field
        # Planning the full level makes thousands, and `__init__` is slow in a frozen class.
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        other.__post_init__()
        return other

    def with_other_weights(self) -> RunSpec:
        """The same run from other starting weights and another random state."""
        return self.replace(weights_seed=self.weights_seed + 1)

    def revealing_gradients(self) -> RunSpec:
        """The same run under plain SGD, whose step shows a gradient that the target cannot."""
        # A 16-bit weight hides any step that is not far larger than itself.
        lr = None if self.precision == "fp32" else 16 * self.loss_scale
        return self.replace(
            optimizer="sgd", lr=lr, schedule="constant", groups=False, clip=None, overflow_step=None
        )

    def with_variant(self, name: str, value: str) -> RunSpec:
        return self.replace(variants=tuple(sorted({**dict(self.variants), name: value}.items())))

    def variant(self, name: str, default: str = "") -> str:
        return dict(self.variants).get(name, default)

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.replicas

    def split(self, global_batch: int, accumulation: int) -> RunSpec:
        """Spread `global_batch` rows over the replicas and `accumulation` micro-batches."""
        parts = accumulation * self.replicas
        if global_batch % parts:
            below = global_batch // parts * parts
            sizes = " or ".join(str(size) for size in (below, below + parts) if size)
            raise SetupError(
                f"a batch of {global_batch} does not divide into {accumulation} micro-batches "
                f"× {self.replicas} replicas; use a multiple of {parts}, such as {sizes}"
            )
        return self.replace(micro_batch=global_batch // parts, accumulation=accumulation)

    @property
    def algorithm(self) -> optimizers.Optimizer:
        """The optimizer that `optimizer` names."""
        return optimizers.named(self.optimizer)

    @property
    def rate(self) -> float:
        return self.algorithm.default_rate if self.lr is None else self.lr

    def rate_factor(self, updates: int) -> float:
        """What the schedule multiplies the rate by after `updates` updates.

        A step skipped for overflow is no update.
        """
        if self.schedule == "constant":
            return 1.0
        if updates < self.warmup_steps:
            return (updates + 1) / (self.warmup_steps + 1)
        progress = min(1.0, (updates - self.warmup_steps) / (self.total_steps - self.warmup_steps))
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return self.final_rate_factor + (1 - self.final_rate_factor) * cosine

    def hyperparameters(self, dimensions: int) -> tuple[float, float]:
        """The base rate and the weight decay of a tensor with this many dimensions."""
        if self.groups and dimensions < 2:
            return self.rate / 2, 0.0
        return self.rate, self.weight_decay if "weight_decay" in self.algorithm.uses else 0.0

    @property
    def first_loss_scale(self) -> float:
        return 1.0 if self.loss_scaling == "none" else self.loss_scale

    def needs(self) -> list[str]:
        """The features that a configuration must have to run this."""
        used = {
            self.precision: self.precision != "fp32",
            self.optimizer: self.algorithm.feature is not None,
            "schedule": self.schedule != "constant",
            "groups": self.groups,
            "clipping": self.clip is not None,
            "accumulation": self.accumulation > 1,
            "token_weighting": self.weighting == "tokens",
            "device_iterations": self.device_iterations > 1,
            "static_loss_scale": self.loss_scaling == "static",
            "dynamic_loss_scale": self.loss_scaling == "dynamic",
            "recompute": self.recompute,
            "serialization": self.serialization > 1,
            "dropout": self.dropout > 0,
            "momentum_masks": self.momentum_mask is not None,
            "sparsity": self.sparsity is not None,
        }
        return [feature for feature, is_used in used.items() if is_used]

    def graph(self) -> RunSpec:
        """This spec less what a compiled graph takes as data: equal graphs are built once."""
        return self.replace(
            seed=0,
            weights_seed=0,
            lr=None,
            schedule="constant",
            prune_after=0,
            sparsity=None if self.sparsity is None else 0,
        )

    @property
    def label(self) -> str:
        """The spec's part of a case id. It leaves out seeds and hyperparameters."""
        optional = {
            self.schedule: self.schedule != "constant",
            "groups": self.groups,
            f"clip{self.clip or 0:g}": self.clip is not None,
            f"mb{self.micro_batch}": self.micro_batch != 2,
            f"acc{self.accumulation}": self.accumulation > 1,
            f"rep{self.replicas}": self.replicas > 1,
            f"ranks{self.model_ranks}": self.model_ranks > 0,
            "tokens": self.weighting == "tokens",
            f"iter{self.device_iterations}": self.device_iterations > 1,
            f"{self.loss_scaling}_scale": self.loss_scaling != "none",
            "overflow": self.overflow_step is not None,
            "recompute": self.recompute,
            f"serial{self.serialization}": self.serialization > 1,
            "dropout": self.dropout > 0,
            "momentum_mask": self.momentum_mask is not None,
            "sparse_late" if self.prune_after else "sparse": self.sparsity is not None,
        }
        words = [self.workload, self.precision, self.optimizer]
        words += [word for word, applies in optional.items() if applies]
        return "-".join(words + [f"{name}.{value}" for name, value in self.variants])

    def describe(self) -> str:
        replicas = f" × {self.replicas} replicas" if self.replicas > 1 else ""
        batches = f"{self.accumulation} micro-batch{'es' if self.accumulation > 1 else ''}"
        told = (self.precision, self.optimizer, "accumulation")
        settings = [need.replace("_", " ") for need in self.needs() if need not in told]
        settings += [f"{name} {value}" for name, value in self.variants]
        settings += [f"shape {self.shape + 1}"] * bool(self.shape)
        return ", ".join([self.workload, *told[:2], f"{batches}{replicas}", *settings])
