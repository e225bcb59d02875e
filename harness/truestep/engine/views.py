"""A step as the checks see it: records and mappings of tensors, from files or from memory."""

from __future__ import annotations

import collections
import dataclasses
import math
from dataclasses import dataclass, field
from typing import (
    Any,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    NamedTuple,
    Sequence,
    Tuple,
)

import torch
from torch import Tensor

from truestep.capture.tape.format import Recording
from truestep.capture.tape.samples import StoredCalls
from truestep.protocol.guarded import Counts
from truestep.protocol.influence import Influence
from truestep.protocol.observed import Backward, Edit, Opening, OptimizerCall
from truestep.protocol.saved import SavedFile
from truestep.protocol.watched import Process

Tensors = Mapping[str, Tensor]
Owned = Tuple[Tensors, Tensors]
"""Samples of weights, and which of their elements a rank has."""


class Section(Tensors):
    """The tensors that are named `name/...`, without that prefix. It copies and loads none."""

    def __init__(self, tensors: Tensors, name: str) -> None:
        self._tensors, self._prefix = tensors, f"{name}/"

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._prefix + name]

    def __contains__(self, name: object) -> bool:
        return f"{self._prefix}{name}" in self._tensors

    def __iter__(self) -> Iterator[str]:
        return (key[len(self._prefix) :] for key in self._tensors if key.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True, eq=False)
class StepView:
    """One rank's call of an optimizer, with what has happened since that optimizer's last.

    A trace gives whole tensors, and a script samples of them. State is named `SLOT/NAME`.
    """

    step: OptimizerCall
    before: Tensors
    after: Tensors
    gradients: Tensors
    state_before: Tensors
    state_after: Tensors
    owned: Tensors = field(default_factory=dict)
    """Which elements of a sample this rank has, for the weights of which it has a part."""
    tried: Tensors = field(default_factory=dict)
    """The results of a `Trial` of the optimizer's own class."""
    rank: int = 0
    passes: tuple[Backward, ...] = ()
    """The backward passes that gave any of the step's weights a gradient."""
    of_pass: Mapping[int, Tensors] = field(default_factory=dict)
    """Each pass's tensors, by its number."""
    edits: tuple[Edit, ...] = ()
    previous: StepView | None = None
    neighbours: Sequence[StepView] = ()
    """All the steps of this rank that are on record, which show what is usual."""
    left: Tensors = field(default_factory=dict)
    """The gradients that were there as a look began."""

    def own(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's elements of a tensor that goes with the weight `name`."""
        owned = self.owned.get(name)
        return tensor[owned] if owned is not None and owned.shape == tensor.shape else tensor

    def scale_of(self, backward: Backward) -> float:
        """What the pass's gradients are divided by on their way to the optimizer."""
        scale = backward.loss_scale * ((self.step.is_stacks and self.step.loss_scale) or 1.0)
        return scale / self.division(backward.types, backward.number)

    def division(self, names: Collection[str], since: int = 0) -> float:
        """The factor that a pipeline has put on these gradients, since the pass of that number."""
        edits = (edit for edit in self.edits if edit.kind == "divide" and edit.after >= since)
        return math.prod(e.factor for e in edits if any(name in names for name in e.names))

    def weight_of(self, passes: Sequence[Backward]) -> float:
        """What the main terms of these passes' losses weigh together, which is 1 for a mean."""
        mains = ((own, max((abs(t.total) for t in own.terms), default=0.0)) for own in passes)
        return math.fsum(total / self.scale_of(own) for own, total in mains)

    def hyperparameters(self, name: str) -> Mapping[str, Any]:
        return self.step.groups[self.step.held[name].group]


class Summand(NamedTuple):
    stored: Tensors
    ranks: tuple[int, ...]
    sums: MutableMapping[str, Tensor]


class RankRecord:
    """A stretch of one process's training, from what its recorder gave `Journal.write`."""

    def __init__(self, process: Process, records: Iterable[tuple[object, Tensors]]) -> None:
        self.process, self.number = process, process.rank
        self.logs: list[tuple[int, str, Callable[[], StoredCalls]]] = []
        """Each log of operator calls, with its step and its name."""
        self.tapes: dict[int, Callable[[], Recording]] = {}
        self.taped_weights: dict[str, Callable[[], Tensors]] = {}
        """The tapes by pass, and their weights by key. Each is fetched only when it is needed."""
        self.passes: dict[int, Backward] = {}
        self.of_pass: dict[int, Tensors] = {}
        self.openings: dict[int, tuple[Opening, Tensors]] = {}
        self.influence: Influence | None = None
        self.saves: list[SavedFile] = []
        self.counts = Counts()
        self.first: RankRecord | None = None
        self.earlier: RankRecord | None = None
        """In a guarded job, this rank's first look, and a later one that shows what is usual."""
        calls: dict[int, tuple[OptimizerCall, Tensors]] = {}
        self.summands: dict[tuple[type, int, str], Summand] = {}
        """By kind and number of record, and by key. `add_up` puts the sums in their place."""
        for record, stored in records:
            tensors = stored
            if isinstance(record, (Backward, OptimizerCall)) and record.summands:
                tensors = collections.ChainMap({}, stored)  # type: ignore[arg-type]
                for key, ranks in record.summands.items():
                    own = Summand(stored, ranks, tensors.maps[0])
                    self.summands[type(record), record.number, key] = own
            if isinstance(record, Backward):
                self.passes[record.number], self.of_pass[record.number] = record, tensors
            elif isinstance(record, Influence):
                self.influence = record
            elif isinstance(record, SavedFile):
                self.saves.append(record)
            elif isinstance(record, Opening):
                self.openings[record.steps] = record, tensors
            elif isinstance(record, OptimizerCall):
                earlier = calls.get(record.number)
                calls[record.number] = (
                    _joined(*earlier, record, tensors) if earlier else (record, tensors)
                )
        passes = self.passes.values()
        self.team = tuple(sorted({self.number}.union(*(own.team for own in passes))))
        """The ranks with which this one computes its passes, as in tensor parallelism."""
        self.stages = frozenset(own.stage for own in passes if own.stage)
        self._calls: list[StepView] = []
        edits: list[Edit] = []
        for step, tensors in calls.values():
            edits += step.edits
            self._calls.append(self._view(step, tensors, edits))
        self.views = [view for view in self._calls if not view.step.is_partly_seen]

    def _view(self, step: OptimizerCall, tensors: Tensors, edits: Sequence[Edit]) -> StepView:
        same = [view for view in self._calls if view.step.optimizer == step.optimizer]
        # An optimizer that is built anew takes over from the last one that had its weights.
        earlier = (view for view in self._calls if view.step.passes < step.passes)
        others = [view for view in earlier if not view.step.held.keys().isdisjoint(step.held)]
        previous = next(reversed(same or others), None)
        since = previous.step.last_pass if previous else 0
        passes = [
            own
            for number, own in self.passes.items()
            if since < number <= step.passes and not own.types.keys().isdisjoint(step.held)
        ]
        # `torch.autograd.grad` is often asked only for a figure, beside the real backward pass.
        passes = [own for own in passes if own.accumulates] or passes
        mine = tuple(dict.fromkeys(e for e in edits if e.after > since or e in step.edits))
        return StepView(
            step,
            before=Section(tensors, "before"),
            after=Section(tensors, "after"),
            gradients=Section(tensors, "gradient"),
            state_before=Section(tensors, "state_before"),
            state_after=Section(tensors, "state_after"),
            owned=Section(tensors, "owned"),
            tried=Section(tensors, "own_rule"),
            rank=self.number,
            passes=tuple(passes),
            of_pass=self.of_pass,
            edits=mine,
            previous=previous,
            neighbours=self._calls,
            left=Section(self.openings[min(self.openings)][1], "left") if self.openings else {},
        )

    def between_steps(self, steps: int) -> Owned:
        """Every model's tensors after so many steps; none if that moment is not on record."""
        tensors = self.openings[steps][1] if steps in self.openings else {}
        return Section(tensors, "value"), Section(tensors, "owned")

    def step_of(self, backward: Backward) -> int:
        later = (own.step.number for own in self._calls if own.step.last_pass >= backward.number)
        return next(later, self.process.steps + 1)


def add_up(ranks: Mapping[int, RankRecord]) -> bool:
    """Put whole samples in the place of their summands, and return whether all were there."""
    is_whole, sums = True, {}
    for rank in ranks.values():
        for place, own in rank.summands.items():
            key, parts = place[2], [ranks[n].summands.get(place) for n in own.ranks if n in ranks]
            if len(found := [part for part in parts if part]) < len(own.ranks):
                is_whole = False
                continue
            if (place, own.ranks) not in sums:
                sums[place, own.ranks] = torch.stack([part.stored[key] for part in found]).sum(0)
            own.sums[key] = sums[place, own.ranks]
    return is_whole


def _joined(
    first: OptimizerCall, earlier: Tensors, part: OptimizerCall, tensors: Tensors
) -> tuple[OptimizerCall, Tensors]:
    """One step from two calls that each update a part of the weights."""
    moved = {
        name: dataclasses.replace(held, group=held.group + len(first.groups))
        for name, held in part.held.items()
    }
    step = dataclasses.replace(
        first, held={**first.held, **moved}, groups=first.groups + part.groups
    )
    return step, collections.ChainMap(earlier, tensors)  # type: ignore[arg-type]
