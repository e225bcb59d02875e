"""What a check found, as data that serves the terminal and the results file alike."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Iterable

from truestep.findings.causes import Cause
from truestep.findings.kinds import GRAVE, KINDS
from truestep.findings.operators import Tried, tally
from truestep.findings.rows import TargetRow
from truestep.findings.sights import Sight

STAGES = {
    "start": "starting weights differ",
    "operator": "an operator's result is wrong",
    "forward": "the loss differs",
    "gradient": "gradients differ",
    "buffer": "buffers differ",
    "update": "updates differ",
    "optimizer": "the optimizer's state differs",
    "replica": "replicas disagree",
    "evaluation": "evaluation differs",
    "dropout": "dropout is wrong",
    "save": "a save went wrong",
    "load": "a load went wrong",
    "mask": "masks do not hold",
    "memory": "device memory grows",
    "activity": "a feature was not active",
    "loss": "the loss is weighted wrongly",
    "combine": "the optimizer gets other gradients than backward gave",
    "settings": "a setting does not do what it says",
    "loop": "the loop does something odd",
    "objective": "the loss trains something else than is meant",
    "saved": "what is saved is not what was trained",
}
IN_THE_OPTIMIZER = "the optimizer"
"""The `module` of a call that an optimizer's step makes."""


@dataclass(frozen=True)
class Finding:
    """One difference. `error` and `limit` are relative to the right value's norm."""

    stage: str
    step: int
    tensor: str
    error: float | None = None
    limit: float | None = None
    factor: float | None = None
    """Set when the tensor is the right one times this number."""
    rank: int | None = None
    detail: str = ""
    hint: str = ""
    """The likely cause, where the numbers fit one."""
    module: str = ""
    """The first module whose output differs, where the target can show that."""
    kind: str = ""
    """The id of what is wrong, which `detail` puts in words."""
    cause: str = ""
    """The id of the likely cause, which `hint` puts in words."""
    line: str = ""
    """Where it happens in a watched script or its libraries, if that is known."""
    operator: str = ""
    """The operator whose wrong result this is, or comes from, such as `aten.mm`."""
    call: str = ""
    """For that operator, the name of the log and the call's place in it: `NAME#PLACE`."""
    sound_at: int | None = None
    """In a guarded job, the last step at which a look found this sound."""
    device: str = ""
    """In a guarded job, the device of the rank, with its machine."""

    @classmethod
    def of(
        cls,
        kind: str,
        where: tuple[str, int, str],
        /,
        *,
        error: float | None = None,
        limit: float | None = None,
        factor: float | None = None,
        rank: int | None = None,
        **values: object,
    ) -> Finding:
        """A finding of one of `KINDS`, at a stage, step and tensor. `values` fill in its words."""
        return cls(*where, error, limit, factor, rank, KINDS[kind].format(**values), kind=kind)

    def because(self, cause: Cause | None) -> Finding:
        return dataclasses.replace(self, cause=cause.id, hint=cause.text) if cause else self

    @property
    def is_grave(self) -> bool:
        """NaN, infinity or a missing tensor, which no wildcard excuses."""
        return self.kind in GRAVE or (self.error is not None and not math.isfinite(self.error))

    @property
    def subject(self) -> tuple[str, str, bool]:
        """A check reports each of these once, so that a small error cannot hide a grave one."""
        return self.stage, self.tensor, self.is_grave

    @property
    def excess(self) -> float:
        """How many times over its limit this is; infinite where there is no measure."""
        if self.error is None or not self.limit:
            return math.inf
        return self.error / self.limit


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The first bad step and stage first, since the later ones usually follow from it."""
    order = list(STAGES)
    return sorted(findings, key=lambda f: (f.step, order.index(f.stage), -f.excess))


@dataclass(frozen=True)
class Layer:
    """One tensor's error and limit, whether it passed or not."""

    stage: str
    step: int
    tensor: str
    error: float
    limit: float


@dataclass
class Verdict:
    """The outcome of one comparison."""

    findings: list[Finding] = field(default_factory=list)
    judged: int = 0
    blind: int = 0
    """Tensors whose limit would have let zero pass."""
    closest: float = 0.0
    """The largest error over limit among the tensors that passed."""
    smallest_caught: dict[str, float] = field(default_factory=dict)
    """For each stage, the least relative error in all tensors that would have been over a limit."""
    twins: int = 0
    steps_unlike_the_twin: int = 0
    """Steps whose gradients were not the twin's own bits, and so put the limits to the test."""
    bit_exact: bool | None = None
    compared: dict[str, int] = field(default_factory=dict)
    """For each stage, how many tensors one step has."""
    layers: list[Layer] = field(default_factory=list)
    """The error and limit of every tensor, at the first step and stage where one was over."""
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """Steps and their losses, by label."""
    notes: list[str] = field(default_factory=list)
    """What a reader must know of what was judged, or was not."""
    absent_slots: list[str] = field(default_factory=list)
    """The CPU's optimizer keeps these, and the target shows other state but not them."""
    unknown_slots: list[str] = field(default_factory=list)
    """The target shows these, and the CPU's optimizer has nothing to hold them against."""
    operators: dict[str, int] = field(default_factory=dict)
    """For each operator, how many of its calls were judged on their own inputs."""
    operators_not_judged: dict[str, str] = field(default_factory=dict)
    """For each operator with calls that could not be, the reason."""
    loss_in_doubt: bool = False
    """A loss was over its limit, but so much else was that its noise was not searched for."""
    backward_not_judged: list[str] = field(default_factory=list)
    """Those of the notes that name a part of the model's own backward pass as left out."""
    sights: tuple[Sight, ...] = ()
    """What the probes of influence showed of one row."""
    tried: list[Tried] = field(default_factory=list)
    """The rows of the operator table."""
    row: TargetRow | None = None
    """One row of a script's batches, with its targets."""

    def note(self, line: str) -> None:
        self.notes += [line] * (line not in self.notes)

    def would_catch(self, stage: str, error: float) -> None:
        self.smallest_caught[stage] = min(error, self.smallest_caught.get(stage, math.inf))

    def absorb(self, other: Verdict) -> None:
        self.findings += other.findings
        self.judged += other.judged
        self.blind += other.blind
        self.closest = max(self.closest, other.closest)
        for stage, error in other.smallest_caught.items():
            self.would_catch(stage, error)
        self.twins += other.twins
        for line in other.notes:
            self.note(line)
        self.steps_unlike_the_twin += other.steps_unlike_the_twin
        self.row = self.row or other.row
        self.layers = self.layers or other.layers
        self.absent_slots += other.absent_slots
        self.unknown_slots += other.unknown_slots
        self.backward_not_judged += other.backward_not_judged
        for name, count in other.operators.items():
            self.operators[name] = self.operators.get(name, 0) + count
        self.operators_not_judged.update(other.operators_not_judged)
        self.tried = tally([*self.tried, *other.tried])
        self.sights = self.sights or other.sights
        self.curves.update(other.curves)
        self.compared.update(other.compared)
        self.loss_in_doubt |= other.loss_in_doubt
        if other.bit_exact is not None:
            self.bit_exact = other.bit_exact and self.bit_exact is not False
