"""What the recorder writes of a process. Beside each record lie samples of tensors.

A weight's name is its model's class, a colon, and its path in that model.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping

BY_HAND = "a hand-written update"
"""The kind of a step that no optimizer takes."""
MOST_TAPES = 8
"""Of one step."""
SAMPLED = ONLY_THE_FIRST, ONLY_IF_SMALL = (
    f"only the first {MOST_TAPES} passes of a step are replayed",
    "of a large model's micro-batches only the first are replayed",
)
"""Why a pass has no tape, though nothing stood in the way."""


@dataclass(frozen=True)
class Term:
    """A part of a loss, with the weights that the real backward pass gave it."""

    kind: str
    """`softmax`; `mean`, of anything else; or `outer`, a mean that has a softmax inside it."""
    line: str
    total: float
    """The sum of its weights, with the loss scale still in it."""
    coefficient: float = 1.0
    """What the script multiplied it by. Divisors are apart."""
    divisors: tuple[float, ...] = ()
    count: int = 0
    """How many of a softmax's `positions` have a weight."""
    positions: int = 0
    is_even: bool = True
    is_signed: bool = False
    has_labels: bool = False
    """Each position has one right class."""
    epsilon: float = 0.0


@dataclass(frozen=True)
class Forward:
    """A call of a model, not from inside another, with gradients on."""

    rows: int
    digest: int
    """Of its first input. That of a batch is the sum of those of its parts, however padded."""
    identity: int
    """Of all its inputs."""
    line: str
    is_kept_whole: bool = False
    """The script holds that input in memory, and gives all of it again and again."""
    labels: int | None = None
    """How many of `labels` are not ignored."""
    left_in_evaluation: str = ""
    """A weight of the module that is, though it has dropout or batch norm."""


@dataclass(frozen=True)
class Backward:
    """Its tensors are `gradient/NAME`; and, if it has a tape, `sketch/NAME` and `loss/N`."""

    number: int
    site: str
    """The same for passes that come from the same lines of the script."""
    line: str
    types: Mapping[str, str] = field(default_factory=dict)
    """That of each gradient that it gave; empty for one that is split over ranks."""
    loss_scale: float = 1.0
    terms: tuple[Term, ...] = ()
    loss_function: str = ""
    """An `autograd.Function` inside which further terms may lie."""
    hides_a_term: bool = False
    """That function's result goes into the loss with no sum or mean between them."""
    other_divisors: tuple[float, ...] = ()
    """What the script divides its plain sums by, where that is no count of their own."""
    forwards: tuple[Forward, ...] = ()
    random_state: str = ""
    """As its first forward pass began."""
    draws: bool = False
    routes: bool = False
    gathers: bool = False
    """Its loss may be over the rows of all ranks, as a contrastive one often is."""
    epochs: int = 0
    """How many times a data loader had begun anew."""
    weights_mark: str = ""
    """Differs once the weights have changed."""
    accumulates: bool = True
    """False for `torch.autograd.grad`."""
    is_for_some: bool = False
    """The script named the tensors that were to get gradients."""
    reaches_inputs: bool = False
    communicating: tuple[str, ...] = ()
    """The functions whose own backward pass talked to other ranks."""
    obstacle: str = ""
    """Why it has no tape."""
    tf32: bool = False
    narrowest: str = ""
    """A 16-bit type, if a model was called under autocast."""


@dataclass(frozen=True)
class Edit:
    """Something that the script did to gradients, outside a backward pass."""

    kind: str
    """clear, unscale, clip_norm, clip_value, write, or hook for one that does the communication."""
    after: int
    """The number of the last backward pass before it."""
    line: str
    names: tuple[str, ...] = ()
    factor: float = 1.0
    threshold: float = 0.0
    types: tuple[str, ...] = ()
    """Those through which a hook takes the gradients."""
    is_lossy: bool = False
    """A hook does more than to scale, cast and add up."""


@dataclass(frozen=True)
class Held:
    """A weight as an optimizer holds it."""

    group: int
    """Its place among the optimizer's parameter groups."""
    dtype: str
    ranks: tuple[int, ...] = ()
    """Those that are known to average its gradient."""
    squares: float = 0.0
    """The sum of the squares of this rank's part of its gradient."""
    is_trainable: bool = True
    is_master: bool = False
    is_split: bool = False
    """Each rank has another part, and which is not known."""


@dataclass(frozen=True)
class OptimizerCall:
    """One call of an optimizer.

    Its tensors are `before/NAME`, `gradient/NAME`, `after/NAME`, and the same with
    `state_before/SLOT/` and `state_after/SLOT/`. `owned/NAME` says which elements of a sample this
    rank has, if not all. `own_rule/RUN/` holds what the optimizer's class gave in a trial.
    """

    number: int
    """The same for calls that each update another part of the weights."""
    optimizer: int
    kind: str
    line: str
    passes: int
    """The number of the last backward pass before it."""
    last_pass: int = 0
    """Later than that, if it called a closure again."""
    held: Mapping[str, Held] = field(default_factory=dict)
    groups: tuple[Mapping[str, Any], ...] = ()
    edits: tuple[Edit, ...] = ()
    """Those since any optimizer's last call."""
    is_skipped: bool = False
    rule: str = ""
    """The class of `torch.optim` that moves each element as this one should."""
    is_trial_partial: bool = False
    no_trial: str = ""
    """Why neither that nor a trial can judge it."""
    is_stacks: bool = False
    is_inside_no_sync: bool = False
    loss_scale: float | None = None
    scale_growth: int | None = None
    """How many steps the scaler has counted towards its next rise."""
    clip: float | None = None
    reduced_in: str = ""
    noisy_evaluations: tuple[str, ...] = ()
    """The lines at which a model drew dropout, without gradients and for no loss."""


@dataclass(frozen=True)
class Opening:
    """Every model between two steps. Its tensors are `value/NAME` and `owned/NAME`."""

    steps: int
    buffers: tuple[str, ...] = ()
    idle_models: tuple[str, ...] = ()
    """Those that have not been called."""
    resting_models: tuple[str, ...] = ()
    """Those that are in evaluation mode."""
    noisy_evaluations: tuple[str, ...] = ()
