"""How a plugin shows `truestep watch` a stack whose optimizer does not hold the model's weights."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer


@dataclass(frozen=True)
class Share:
    """The elements `start` to `start + count` of a weight, which this rank's optimizer updates."""

    weight: nn.Parameter
    """As the model holds it."""
    shape: tuple[int, ...]
    """That of the whole weight."""
    holder: Tensor
    """The optimizer's own parameter, in which those elements lie from `offset` on."""
    start: int
    count: int
    offset: int = 0


@dataclass(frozen=True)
class StackStep:
    """A step, as it stands when the stack calls a torch optimizer."""

    shares: Sequence[Share]
    ranks: tuple[int, ...]
    """Those whose gradients are averaged, this one among them."""
    loss_scale: float = 1.0
    """By which this step's backward passes were scaled. The optimizer's gradients no longer are."""
    clip: float | None = None
    """The norm to which the stack has clipped them."""
    factor: float = 1.0
    """What the optimizer itself multiplies its gradients by, as it reads them."""
    reduced_in: str = ""
    """A narrower type than the gradients' own in which they are summed, such as "bfloat16"."""
    rule: str = ""
    """The class of `torch.optim` whose rule a native optimizer follows, such as "AdamW"."""


class StackView(abc.ABC):
    """It is built in each of the script's processes, and must not import the stack by itself.

    Its methods may start no collective, and must change nothing.
    """

    package: str
    """The stack's top-level package."""

    def __init__(self, skipped: Callable[[Optimizer], None]) -> None:
        self.skipped = skipped
        """Call it when the stack throws a step's gradients away, as after an overflow."""
        self.between_steps: Callable[[], None] = lambda: None
        """Call it as a pipeline begins a step, so that all of its ranks can be ended there."""

    @abc.abstractmethod
    def attach(self) -> None:
        """Called once, when a script that has imported `package` next calls a model."""

    @abc.abstractmethod
    def step(self, optimizer: Optimizer, kwargs: Mapping[str, Any]) -> StackStep | None:
        """Called before `optimizer.step(**kwargs)`. None if it is not the stack's optimizer.

        Raise `Unsupported` for a setting whose gradients cannot be shown.
        """

    def held(self, weight: nn.Parameter) -> Share | None:
        """Where this rank keeps a model's weight between steps, if not in the weight itself."""
        return None

    def stage(self) -> tuple[int, int] | None:
        """During a pipeline's backward pass, the index of its stage and the number of stages."""
        return None
