"""The record of one command, read back: its ranks, their backward passes and their steps."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence, TypeVar

import torch
from torch import Tensor

from truestep.codec import decode
from truestep.engine.measure.floors import report
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause
from truestep.protocol.channel import Channel
from truestep.protocol.observed import Backward, Edit, Opening, OptimizerCall
from truestep.protocol.tensorfile import TensorFile
from truestep.protocol.watched import Process, WatchSettings, jobs_of, processes_in

_Record = TypeVar("_Record")
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Window:
    """One rank's step, with what has happened since that optimizer's last."""

    rank: RankRecord
    step: OptimizerCall
    tensors: Tensors
    passes: tuple[Backward, ...]
    """The backward passes that gave any of the step's weights a gradient."""
    edits: tuple[Edit, ...]
    previous: Window | None

    def owned(self, name: str) -> Any:
        """An index that takes this rank's elements from a sample."""
        return self.tensors.get(f"owned/{name}", ...)

    def scale_of(self, backward: Backward) -> float:
        return backward.loss_scale * ((self.step.is_stacks and self.step.loss_scale) or 1.0)

    def weight_of(self, passes: Sequence[Backward]) -> float:
        """What the main terms of these passes' losses weigh together, which is 1 for a mean."""
        mains = ((own, max((abs(t.total) for t in own.terms), default=0.0)) for own in passes)
        return math.fsum(total / self.scale_of(own) for own, total in mains)

    def hyperparameters(self, name: str) -> Mapping[str, Any]:
        return self.step.groups[self.step.held[name].group]


class RankRecord:
    def __init__(self, folder: Path, process: Process) -> None:
        self.folder, self.process, self.number = folder, process, process.rank
        self.passes = {own.number: own for own, _ in self._read("pass", Backward)}
        self.openings = {own.steps: (own, t) for own, t in self._read("opening", Opening)}
        self.windows: list[Window] = []
        edits: list[Edit] = []
        for step, tensors in _joined(self._read("step", OptimizerCall)):
            edits += step.edits
            self.windows.append(self._window(step, tensors, edits))

    def _read(self, kind: str, record: type[_Record]) -> Iterator[tuple[_Record, Tensors]]:
        files = self.folder.glob(f"{kind}[0-9]*.json")
        for file in sorted(files, key=lambda file: int(file.stem[len(kind) :])):
            own = decode(record, Channel(self.folder).get(file.name))
            yield own, TensorFile.open(file.with_suffix(".safetensors"))

    def _window(self, step: OptimizerCall, tensors: Tensors, edits: Sequence[Edit]) -> Window:
        same = [w for w in self.windows if w.step.optimizer == step.optimizer]
        # An optimizer that is built anew takes over from the last one that had its weights.
        others = [
            w
            for w in self.windows
            if w.step.passes < step.passes and not w.step.held.keys().isdisjoint(step.held)
        ]
        previous = next(reversed(same or others), None)
        since = previous.step.last_pass if previous else 0
        passes = [
            own
            for number, own in self.passes.items()
            if since < number <= step.passes and not own.types.keys().isdisjoint(step.held)
        ]
        # `torch.autograd.grad` is often asked only for a figure, beside the real backward pass.
        passes = [own for own in passes if own.accumulates] or passes
        mine = (edit for edit in edits if edit.after > since or edit in step.edits)
        return Window(self, step, tensors, tuple(passes), tuple(dict.fromkeys(mine)), previous)

    def of_pass(self, backward: Backward) -> Tensors:
        return TensorFile.open(self.folder / f"pass{backward.number}.safetensors")

    def step_of(self, backward: Backward) -> int:
        later = (w.step.number for w in self.windows if w.step.last_pass >= backward.number)
        return next(later, len(self.windows) + 1)


def _joined(parts: Iterator[tuple[OptimizerCall, Tensors]]) -> list[tuple[OptimizerCall, Tensors]]:
    steps: dict[int, tuple[OptimizerCall, Tensors]] = {}
    for part, tensors in parts:
        if part.number in steps:
            first, earlier = steps[part.number]
            moved = {
                name: dataclasses.replace(held, group=held.group + len(first.groups))
                for name, held in part.held.items()
            }
            part = dataclasses.replace(
                first, held={**first.held, **moved}, groups=first.groups + part.groups
            )
            tensors = collections.ChainMap(earlier, tensors)  # type: ignore[arg-type]
        steps[part.number] = part, tensors
    return list(steps.values())


class Script:
    """One job of a command: the ranks that train together."""

    @classmethod
    def all_in(cls, folder: Path) -> list[Script]:
        stepped = {own: process for own, process in processes_in(folder).items() if process.steps}
        return [cls(job) for job in jobs_of(stepped) or [{}]]

    def __init__(self, job: Mapping[Path, Process]) -> None:
        self.ranks = chosen = {
            process.rank: RankRecord(own, process) for own, process in job.items()
        }
        self.steps = min((len(rank.windows) for rank in chosen.values()), default=0)
        self.size = max((rank.process.ranks for rank in chosen.values()), default=1)
        held = {name for window in self.windows() for name in window.step.held}
        labels = {name.partition(":")[0] for name in held} - {""}
        self._only_model = f"{labels.pop()}:" if len(labels) == 1 else ":"

    @property
    def asked_updates(self) -> int:
        """The number of updates asked for. With `--resume`, the first command takes one more."""
        folder = next(iter(self.ranks.values())).folder.parent
        return decode(WatchSettings, Channel(folder).get("settings")).steps

    def at(self, place: int) -> list[Window]:
        """Every rank's step of this place, from 0."""
        return [rank.windows[place] for rank in self.ranks.values()]

    def windows(self) -> Iterator[Window]:
        return (window for place in range(self.steps) for window in self.at(place))

    @functools.cached_property
    def averages_weights(self) -> bool:
        """Whether its ranks part in a step, and the script then brings all of them together."""

        def is_alike(place: int, when: str) -> bool:
            first, *others = self.at(place)
            keys = [f"{when}/{name}" for name in first.step.held]
            pairs = ((first.tensors[key], w.tensors.get(key)) for w in others for key in keys)
            return all(other is not None and torch.equal(one, other) for one, other in pairs)

        places = range(1, self.steps)
        return any(is_alike(n, "before") and not is_alike(n - 1, "after") for n in places)

    def shown(self, name: str) -> str:
        """A name as findings show it: without its model's class, if only one model is trained."""
        return (
            name.replace(self._only_model, "", name.startswith(self._only_model))
            .replace(":", ".")
            .lstrip(".")
        )

    def require(self, link: str) -> None:
        if not self.steps:
            raise Unsupported(self.why_not(link) or "no optimizer took a step")

    def why_not(self, link: str) -> str:
        reasons = (rank.process.unjudged.get(link, "") for rank in self.ranks.values())
        return next(filter(None, reasons), "")

    def add(
        self,
        verdict: Verdict,
        finding: Finding,
        line: str = "",
        cause: Cause | None = None,
        rank: int | None = None,
    ) -> None:
        """Add a finding with its line, cause and rank. A tensor is reported once."""
        own = rank if len(self.ranks) > 1 else None
        report(verdict, dataclasses.replace(finding, line=line, rank=own).because(cause))

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def whole(self, place: int) -> dict[str, Tensor]:
        """A step's samples, put together from the ranks' parts."""
        return _together([window.tensors for window in self.at(place)])

    def opening(self, steps: int) -> dict[str, Tensor]:
        parts = [rank.openings[steps][1] for rank in self.ranks.values() if steps in rank.openings]
        return {key[len("value/") :]: value for key, value in _together(parts).items()}


def _together(parts: Sequence[Tensors]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for tensors in parts:
        for key in tensors:
            if not key.startswith(("owned/", "own_rule/")):
                value, owned = tensors[key], tensors.get(f"owned/{name_in(key)}")
                if key in found and owned is not None and owned.shape == value.shape:
                    found[key] = torch.where(owned, value, found[key])
                found.setdefault(key, value)
    return found


def name_in(key: str) -> str:
    return key.split("/", 2 if key.startswith("state_") else 1)[-1]


def epsilon(*types: str) -> float:
    return max(torch.finfo(getattr(torch, kind)).eps for kind in (*filter(None, types), "float32"))


def count(number: int, thing: str, things: str = "") -> str:
    return f"{number:,} {thing if number == 1 else things or thing + 's'}"


def gaps_by_reason(names: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    """A gap's text for each reason, from the tensors that were not judged for it."""
    return tuple(f"{some(list(dict.fromkeys(own)))}, since {why}" for why, own in names.items())


def some(names: Sequence[str]) -> str:
    return names[0] + f" and {count(len(names) - 1, 'other')}" * (len(names) > 1)
