"""The record that a run leaves: a folder with `trace.json` and tensor files."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from truestep.codec import decode, encode
from truestep.errors import SetupError
from truestep.numerics import Numerics
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo

TRACE_FORMAT = 2
"""In format 2, a snapshot may name an earlier file for a frozen weight. Other traces keep 1."""


@dataclass(frozen=True)
class State:
    """A snapshot of a trainer's tensors, in one file for each rank."""

    folder: Path
    name: str
    step: int
    position: int = 0
    loss_scale: float = 1.0

    def file(self, rank: int = 0) -> Path:
        return self.folder / f"{self.name}.rank{rank}.safetensors"


@dataclass(frozen=True)
class Step:
    number: int
    batch: int
    loss: float | None
    """The mean over all ranks; None if the target did not fetch it."""
    seconds: float
    before: State | None
    after: State | None


@dataclass(frozen=True)
class Evaluation:
    loss: float
    batch: int
    state: State


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    before: State
    """The trainer's state just before the save."""
    after: State
    listed_before: tuple[Path, ...] | None
    listed_after: tuple[Path, ...] | None
    other_paths: tuple[Path, ...] = ()
    """What `save` gave on rank 1 and up, if not all ranks gave `path`."""


@dataclass(frozen=True)
class Trace:
    """A run of a target. `trace[3:]` is the same run without its first three steps."""

    folder: Path
    spec: RunSpec
    workload: WorkloadInfo
    numerics: Numerics
    features: tuple[str, ...]
    ranks: int
    built: State
    """The state of the new trainer, before any load."""
    start: State
    final: State
    steps: tuple[Step, ...]
    checkpoints: tuple[Checkpoint, ...]
    evaluations: tuple[Evaluation, ...]
    activity: Mapping[str, int]
    notes: tuple[str, ...]
    seconds: Mapping[str, float]
    resumed_from: Path | None
    """The folder of the trace whose optimizer state this run continues."""
    imported: bool = False
    """It was recorded by an earlier run, perhaps under another release of the stack."""
    device: Any = field(default=None, compare=False, repr=False)
    """The `Device` that gave a suite this trace, so that an assertion need not be told.

    It is no part of the record. Only `judging.device.device_of` reads it.
    """
    compiled: bool = False
    """`torch.compile` took part, so the dispatcher saw little of the step."""

    def __getitem__(self, steps: slice) -> Trace:
        return dataclasses.replace(self, steps=self.steps[steps])

    @property
    def checkpoint(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def losses(self) -> list[float | None]:
        return [step.loss for step in self.steps]

    def points(self, first: int = 0) -> list[tuple[str, int, float | None]]:
        """Curve, step and loss, as if the run began after step `first`, whatever it loaded."""
        offset = first - self.start.step
        points = [("train", step.number + offset, step.loss) for step in self.steps]
        points += [("validation", e.state.step + offset, e.loss) for e in self.evaluations]
        return sorted(points, key=lambda point: point[1])

    @property
    def given_file(self) -> Path:
        """The weights, buffers and masks that the trainer was given."""
        return self.folder / "given.safetensors"

    @property
    def export_folder(self) -> Path:
        return self.folder / "export"

    def tapes(self, step: int) -> list[Path]:
        """The stems of the files of each forward pass that was taped in a step, on any rank."""
        return sorted(file.with_suffix("") for file in self.folder.glob(f"tape{step}.*.json"))

    def calls(self, step: int) -> list[Path]:
        """The stems of the logs of a step's operator calls, one for each rank."""
        return sorted(file.with_suffix("") for file in self.folder.glob(f"calls{step}.*.json"))

    def batch_file(self, index: int) -> Path:
        return self.folder / f"batch{index}.safetensors"

    def only(self, numbers: list[int]) -> Trace:
        return dataclasses.replace(self, steps=tuple(s for s in self.steps if s.number in numbers))

    @classmethod
    def read(cls, folder: Path) -> Trace:
        return TraceFile.read(folder).trace(folder)


@dataclass(frozen=True)
class StateEntry:
    step: int
    position: int = 0
    loss_scale: float = 1.0


@dataclass(frozen=True)
class StepEntry:
    number: int
    batch: int
    loss: float | None
    seconds: float
    before: str | None
    after: str | None


@dataclass(frozen=True)
class EvaluationEntry:
    loss: float
    batch: int
    state: str


@dataclass(frozen=True)
class CheckpointEntry:
    path: str
    before: str
    after: str
    listed_before: tuple[str, ...] | None
    listed_after: tuple[str, ...] | None
    other_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class TraceFile:
    """`trace.json`. States go by their names, and paths are relative, so a trace can be moved."""

    spec: RunSpec
    workload: WorkloadInfo
    numerics: Numerics
    features: tuple[str, ...]
    ranks: int
    start: str
    final: str
    states: Mapping[str, StateEntry]
    steps: tuple[StepEntry, ...]
    checkpoints: tuple[CheckpointEntry, ...]
    evaluations: tuple[EvaluationEntry, ...]
    activity: Mapping[str, int]
    notes: tuple[str, ...]
    seconds: Mapping[str, float]
    resumed_from: str | None = None
    compiled: bool = False
    format: int = 1

    @classmethod
    def read(cls, folder: Path) -> TraceFile:
        data = json.loads((folder / "trace.json").read_text(encoding="utf-8"))
        if data["format"] not in range(1, TRACE_FORMAT + 1):
            raise SetupError(f"{folder} has trace format {data['format']}; upgrade truestep")
        return decode(cls, data)

    def write(self, folder: Path) -> None:
        (folder / "trace.json").write_text(json.dumps(encode(self)), encoding="utf-8")

    def trace(self, folder: Path) -> Trace:
        states = {name: State(folder, name, **vars(state)) for name, state in self.states.items()}

        def state(name: str | None) -> State | None:
            return None if name is None else states[name]

        def paths(names: tuple[str, ...] | None) -> tuple[Path, ...] | None:
            return None if names is None else tuple(folder / name for name in names)

        return Trace(
            folder=folder,
            spec=self.spec,
            workload=self.workload,
            numerics=self.numerics,
            features=self.features,
            ranks=self.ranks,
            built=states["built"],
            start=states[self.start],
            final=states[self.final],
            steps=tuple(
                Step(s.number, s.batch, s.loss, s.seconds, state(s.before), state(s.after))
                for s in self.steps
            ),
            checkpoints=tuple(
                Checkpoint(
                    folder / c.path,
                    states[c.before],
                    states[c.after],
                    paths(c.listed_before),
                    paths(c.listed_after),
                    paths(c.other_paths) or (),
                )
                for c in self.checkpoints
            ),
            evaluations=tuple(
                Evaluation(e.loss, e.batch, states[e.state]) for e in self.evaluations
            ),
            activity=self.activity,
            notes=self.notes,
            seconds=self.seconds,
            compiled=self.compiled,
            resumed_from=folder.parent / self.resumed_from if self.resumed_from else None,
        )
