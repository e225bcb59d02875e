"""What the recorder writes of a process. Beside each record lie samples of tensors.

A weight's name is its model's class, a colon, and its path in that model.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping

from truestep.findings import Verdict
from truestep.protocol.order import Headway
from truestep.protocol.saved import Average
from truestep.protocol.setups import Setup
from truestep.protocol.targets import LossTargets

BY_HAND = "a hand-written update"
"""The kind of a step that no optimizer takes."""


@dataclass(frozen=True)
class Term:
    """A part of a loss, with the weights that the real backward pass gave it."""

    kind: str
    """`softmax`; `mean`, of anything else; or `outer`, a mean that has a softmax inside it."""
    line: str
    total: float
    """The sum of the term's weights, with the loss scale still in it."""
    coefficient: float = 1.0
    """What the script multiplied the term by. Divisors are apart."""
    divisors: tuple[float, ...] = ()
    count: int = 0
    """How many of a softmax's `positions` have a weight."""
    positions: int = 0
    is_even: bool = True
    is_signed: bool = False
    has_labels: bool = False
    """Whether each position has one right class."""
    epsilon: float = 0.0


@dataclass(frozen=True)
class PlainSum:
    """A sum in a loss that is divided by no count of its own, though it may be by the step's."""

    term: Term
    counts: tuple[int, ...]
    """Its elements, its rows, and those elements that a mask keeps."""


@dataclass(frozen=True)
class Forward:
    """A call of a model, not from inside another, with gradients on."""

    rows: int
    digest: int
    """The first input's digest. A batch's is the sum of those of its parts, however padded."""
    identity: int
    """A hash of all the call's inputs."""
    line: str
    row_digests: tuple[int, ...] = ()
    """Those of the first input's rows, if it has few enough."""
    is_kept_whole: bool = False
    """Whether the script holds the first input in memory, and gives all of it again and again."""
    labels: int | None = None
    """How many elements of the argument `labels` are not ignored."""
    left_in_evaluation: str = ""
    """A weight's name from a module left in evaluation mode though it has dropout or batch norm."""


@dataclass
class Pieces:
    """What a process has judged of its own passes, since the last one ended."""

    verdict: Verdict = field(default_factory=Verdict)
    warnings: Verdict = field(default_factory=Verdict)
    judged: dict[str, dict[str, int]] = field(default_factory=dict)
    """How many pieces of each name were `replayed`, `called`, or `compiled` and compared."""
    compared: int = 0
    """How many saved or recomputed tensors were compared with those of the forward pass."""
    gaps: dict[str, str] = field(default_factory=dict)
    """By name, why a piece could not be judged."""


@dataclass(frozen=True)
class Lost:
    """A trained weight that a loss depends on, and that the backward pass gave no gradient."""

    name: str
    follows_a_trained_one: bool
    """Whether a weight that the forward pass used earlier did get one."""
    is_detached: bool
    """Whether it was read with gradients on, as opposed to under `torch.no_grad`."""
    is_in_a_recompute: bool
    """Whether it lies in a reentrant recompute that autograd never runs again."""


@dataclass(frozen=True)
class StagePlace:
    """A stage of a pipeline."""

    index: int
    count: int

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


@dataclass(frozen=True)
class Backward:
    """One backward pass of a script. Its tensors are `gradient/NAME`.

    In a pipeline, `taken` is the gradient that it began with, and `handed/N` are its inputs'.
    """

    number: int
    site: str
    """A digest that is the same for passes that come from the same lines of the script."""
    line: str
    types: Mapping[str, str] = field(default_factory=dict)
    """The type of each gradient that the pass gave."""
    loss_scale: float = 1.0
    terms: tuple[Term, ...] = ()
    loss_function: str = ""
    """An `autograd.Function` inside which further terms may lie."""
    hides_a_term: bool = False
    """Whether the result of `loss_function` goes into the loss with no sum or mean between them."""
    sums: tuple[PlainSum, ...] = ()
    """The sums of a loss that has no term."""
    targets: LossTargets | None = None
    forwards: tuple[Forward, ...] = ()
    random_state: str = ""
    """A digest of the random generators as the first of its forward passes began."""
    draws: bool = False
    routes: bool = False
    gathers: bool = False
    """Whether the loss may be over the rows of all ranks, as a contrastive one often is."""
    epochs: int = 0
    """How many times a data loader had begun anew."""
    headway: Headway = field(default_factory=Headway)
    weights_mark: str = ""
    """A digest of the weights, which differs once they have changed."""
    accumulates: bool = True
    """Whether the pass adds to `.grad`, which `torch.autograd.grad` does not."""
    reaches_inputs: bool = False
    pieces: Pieces = field(default_factory=Pieces, compare=False)
    lost: tuple[Lost, ...] = ()
    owed: Mapping[str, int] = field(default_factory=dict)
    """By name, the calls so far that no judged piece stands for."""
    splits: bool = False
    """Whether its forward pass computed with tensors that are distributed over the ranks."""
    summands: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each tensor that is only a summand of a sample, the ranks that hold its summands."""
    team: tuple[int, ...] = ()
    """The ranks that compute this one pass together, as in tensor parallelism."""
    stage: StagePlace | None = None
    tf32: bool = False
    narrowest: str = ""
    """A 16-bit type, if a model was called under autocast."""


@dataclass(frozen=True)
class Edit:
    """Something that the script did to gradients, outside a backward pass."""

    kind: str
    """clear, unscale, clip_norm, clip_value, write, a pipeline's divide, or DDP's hook.

    A library's own clipping that found no gradient is clip_nothing.
    """
    after: int
    """The number of the last backward pass before the edit."""
    line: str
    names: tuple[str, ...] = ()
    factor: float = 1.0
    threshold: float = 0.0
    types: tuple[str, ...] = ()
    """The types through which a hook takes the gradients."""
    is_lossy: bool = False
    """Whether a hook does more than to scale, cast and add up."""
    given: int = 0
    """How many tensors a clipping was given."""
    found_gradients: bool = False
    is_in_backward: bool = False


@dataclass(frozen=True)
class Held:
    """A weight as an optimizer holds it."""

    group: int
    """The place of the weight's group among the optimizer's parameter groups."""
    dtype: str
    ranks: tuple[int, ...] = ()
    """The ranks that are known to average the weight's gradient."""
    squares: float = 0.0
    """The sum of the squares of this rank's part of the weight's gradient."""
    is_trainable: bool = True
    is_master: bool = False
    is_shared: bool = False
    """The weight lies in memory that other processes can write, as in Hogwild training."""
    has_turn: bool = True
    """Whether the passes have samples of its gradient. Under `guard`, weights take turns."""


@dataclass(frozen=True)
class OptimizerCall:
    """One call of an optimizer.

    Its tensors are `before/NAME`, `gradient/NAME`, `after/NAME`, and the same with
    `state_before/SLOT/` and `state_after/SLOT/`. `owned/NAME` says which elements of a sample this
    rank has, if not all. `own_rule/RUN/` holds what the optimizer's class gave in a trial.
    """

    number: int
    """The step's number, shared by calls that each update another part of the weights."""
    optimizer: int
    kind: str
    line: str
    passes: int
    """The number of the last backward pass before the call."""
    last_pass: int = 0
    """The last backward pass at the call's end: after `passes`, if it called a closure again."""
    held: Mapping[str, Held] = field(default_factory=dict)
    groups: tuple[Mapping[str, Any], ...] = ()
    edits: tuple[Edit, ...] = ()
    """The edits to gradients since any optimizer's last call."""
    is_skipped: bool = False
    rule: str = ""
    """The class of `torch.optim` that moves each element as this one should."""
    is_trial_partial: bool = False
    is_native: bool = False
    """Whether a kernel that is not torch's does the work, so that a trial proves little."""
    no_trial: str = ""
    """Why neither `rule` nor a trial can judge the call."""
    had_its_turn: bool = False
    """Whether the processes that share its weights waited for this step."""
    is_stacks: bool = False
    is_inside_no_sync: bool = False
    loss_scale: float | None = None
    scale_growth: int | None = None
    """How many steps the scaler has counted towards its next rise."""
    clip: float | None = None
    reduced_in: str = ""
    summands: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """As for a backward pass. A gradient may reach an optimizer before it is summed."""
    noisy_evaluations: tuple[str, ...] = ()
    """The lines at which a model drew dropout, without gradients and for no loss."""
    setup: Setup = field(default_factory=Setup)
    is_partly_seen: bool = False
    """Whether a look began after some of the passes that may go into this step."""


@dataclass(frozen=True)
class Opening:
    """Every model between two steps. Its tensors are `value/NAME` and `owned/NAME`.

    As a look begins, `left/NAME` is a gradient that is left from before.
    """

    steps: int
    buffers: tuple[str, ...] = ()
    idle_models: tuple[str, ...] = ()
    """The models that have not been called."""
    resting_models: tuple[str, ...] = ()
    """The models that are in evaluation mode."""
    noisy_evaluations: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """By label, what the script calls the models that share a class."""
    averages: tuple[Average, ...] = ()
    stepped: tuple[str, ...] = ()
    """The weights of those optimizers that stepped before a look began."""
