"""The record that a run leaves: a folder with `trace.json` and tensor files."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from truestep.errors import SetupError
from truestep.numerics import Numerics
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo

TRACE_FORMAT = 1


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

    def __getitem__(self, steps: slice) -> Trace:
        return dataclasses.replace(self, steps=self.steps[steps])

    @property
    def checkpoint(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def losses(self) -> list[float | None]:
        return [step.loss for step in self.steps]

    @property
    def given_file(self) -> Path:
        """The weights, buffers and masks that the trainer was given."""
        return self.folder / "given.safetensors"

    @property
    def export_folder(self) -> Path:
        return self.folder / "export"

    def batch_file(self, index: int) -> Path:
        return self.folder / f"batch{index}.safetensors"

    def only(self, numbers: list[int]) -> Trace:
        return dataclasses.replace(self, steps=tuple(s for s in self.steps if s.number in numbers))

    @classmethod
    def read(cls, folder: Path) -> Trace:
        data = json.loads((folder / "trace.json").read_text(encoding="utf-8"))
        if data["format"] != TRACE_FORMAT:
            raise SetupError(f"{folder} has trace format {data['format']}; upgrade truestep")
        states = {name: State(folder, name, **state) for name, state in data["states"].items()}

        def paths(names: list[str] | None) -> tuple[Path, ...] | None:
            return None if names is None else tuple(folder / name for name in names)

        return cls(
            folder=folder,
            spec=RunSpec.from_json(data["spec"]),
            workload=WorkloadInfo.from_json(data["workload"]),
            numerics=Numerics(**data["numerics"]),
            features=tuple(data["features"]),
            ranks=data["ranks"],
            built=states["built"],
            start=states[data["start"]],
            final=states[data["final"]],
            steps=tuple(
                Step(**{**s, "before": states.get(s["before"]), "after": states.get(s["after"])})
                for s in data["steps"]
            ),
            checkpoints=tuple(
                Checkpoint(
                    folder / c["path"],
                    states[c["before"]],
                    states[c["after"]],
                    paths(c["listed_before"]),
                    paths(c["listed_after"]),
                )
                for c in data["checkpoints"]
            ),
            evaluations=tuple(
                Evaluation(e["loss"], e["batch"], states[e["state"]]) for e in data["evaluations"]
            ),
            activity=data["activity"],
            notes=tuple(data["notes"]),
            seconds=data["seconds"],
            resumed_from=data["resumed_from"] and folder.parent / data["resumed_from"],
        )
