"""Running a trainer and writing down what it does."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from truestep.errors import SetupError
from truestep.tensorfile import write_tensors
from truestep.trace import TRACE_FORMAT, State
from truestep.trainer import Batch, Progress, Trainer
from truestep.worker import contract
from truestep.worker.serve import Rank
from truestep.worker.session import Session

_FIRST_EVALUATION_BATCH = 1_000_000
_FIRST_DISCARDED_BATCH = 2_000_000


def record(this: Rank, job: Mapping[str, Any], plan: Mapping[str, Any]) -> dict[str, Any]:
    """Carry out `plan`, and return this rank's part of `trace.json`."""
    began, this.compile_seconds = time.monotonic(), 0.0
    session = Session.prepare(this, job, plan["observe"])
    folder = Path(plan["folder"])
    weight_masks = session.context.workload.masks(session.model, session.spec.sparsity)
    if this.rank == 0:
        given = {
            "weights": session.model.state_dict(),
            "masks": weight_masks or session.context.momentum_masks,
        }
        write_tensors(folder / "given.safetensors", _flatten(given))
    counts_itself = session.trainer_class.counts_recompute(job["config"])
    recomputed = set() if counts_itself else _watch_recompute(session)
    with session.trainer() as trainer:
        recorder = Recorder(trainer, folder, weight_masks)
        start = recorder.begin(plan)
        recorder.train(plan)
        if plan["export"]:
            trainer.export(folder / "export")
        final = recorder.latest or recorder.snapshot("final")
        return {
            "format": TRACE_FORMAT,
            "spec": job["spec"],
            "workload": job["workload"],
            "numerics": dataclasses.asdict(trainer.numerics),
            "features": job["features"],
            "ranks": this.ranks,
            "start": start,
            "final": final,
            **recorder.entries,
            "activity": {"recompute": len(recomputed), **trainer.activity()},
            "notes": list(trainer.notes()),
            "seconds": {"compile": this.compile_seconds, "total": time.monotonic() - began},
        }


def _watch_recompute(session: Session) -> set[str]:
    """Collect the blocks whose layers run again during a backward pass."""
    recomputed: set[str] = set()

    def watch(block: str) -> None:
        def note(layer: nn.Module, inputs: Any) -> None:
            if torch._C._current_graph_task_id() != -1:
                recomputed.add(block)

        layers = session.model.get_submodule(block).modules()
        first = next((layer for layer in layers if list(layer.parameters(recurse=False))), None)
        if first is not None:
            first.register_forward_pre_hook(note)

    for block in session.context.workload.layout.blocks:
        watch(block)
    return recomputed


def _flatten(sections: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {
        f"{section}/{name}": tensor
        for section, tensors in sections.items()
        for name, tensor in tensors.items()
    }


class Recorder:
    def __init__(self, trainer: Trainer, folder: Path, weight_masks: Mapping[str, Tensor]) -> None:
        self.trainer, self.folder, self.weight_masks = trainer, folder, weight_masks
        self.spec, self.context = trainer.spec, trainer.context
        self.progress = Progress()
        self.latest: str | None = None
        """The snapshot that shows the trainer as it is now, if there is one."""
        self.entries: dict[str, Any] = {
            "states": {},
            "steps": [],
            "checkpoints": [],
            "evaluations": [],
        }

    def begin(self, plan: Mapping[str, Any]) -> str:
        start = self.snapshot("built")
        resume = plan["resume"]
        if self.weight_masks and self.spec.prune_after <= (resume["step"] if resume else 0):
            start = self.prune()
        if resume:
            discarded = range(_FIRST_DISCARDED_BATCH, _FIRST_DISCARDED_BATCH + plan["steps_before"])
            if discarded:
                self.trainer.run([self.batch(index) for index in discarded], lambda loss: None)
            self.progress = self.trainer.load(Path(resume["path"]), plan["weights_only"])
            if not isinstance(self.progress, Progress):
                raise SetupError("Trainer.load must return the Progress that save was given")
            start = self.snapshot("loaded")
        return start

    def train(self, plan: Mapping[str, Any]) -> None:
        """Train in stretches, since a stack that owns its loop can be interrupted only between."""
        first = self.progress.step
        prune_at = self.spec.prune_after - first if self.weight_masks else 0
        stops = {0, plan["steps"], *plan["save"], *plan["evaluate"], max(0, prune_at)}
        done = 0
        for stop in sorted(stop for stop in stops if stop <= plan["steps"]):
            if stop > done:
                self.stretch(stop - done)
            done = stop
            if stop == prune_at and stop > 0:
                self.prune()
            for _ in range(plan["save"].count(stop)):
                self.save(plan["listing"])
            if stop in plan["evaluate"]:
                self.evaluate()

    def stretch(self, count: int) -> None:
        batches = [self.batch(self.progress.position + offset) for offset in range(count)]
        last = self.progress.step + count
        began = time.monotonic()

        def after_step(loss: float | None) -> None:
            nonlocal began
            seconds = time.monotonic() - began
            before, self.latest = self.latest, None
            index = self.progress.position
            self.progress = Progress(self.progress.step + 1, index + 1)
            if self.context.observed:
                self.snapshot(f"step{self.progress.step}", gradients=True)
            self.entries["steps"].append(
                {
                    "number": self.progress.step,
                    "batch": index,
                    "loss": None if loss is None else contract.number("a step", loss),
                    "seconds": seconds,
                    "before": before,
                    "after": self.latest,
                }
            )
            began = time.monotonic()

        self.trainer.run(batches, after_step)
        if self.progress.step != last:
            raise SetupError(
                f"Trainer.run was given {count} batches and called after_step "
                f"{count + self.progress.step - last} times; call it once for each"
            )

    def batch(self, index: int) -> Batch:
        batch = self.context.workload.batch(self.spec, index)
        if self.context.rank == 0:
            write_tensors(self.folder / f"batch{index}.safetensors", batch.inputs)
        return batch

    def prune(self) -> str:
        self.trainer.prune(self.weight_masks)
        return self.snapshot("pruned")

    def save(self, listing: bool) -> None:
        root = self.folder / "checkpoints"
        root.mkdir(exist_ok=True)

        def listed() -> list[str] | None:
            paths = self.trainer.checkpoints(root) if listing else None
            return None if paths is None else [self.relative(path) for path in paths]

        number = len(self.entries["checkpoints"])
        entry = {
            "before": self.latest or self.snapshot(f"unsaved{number}"),
            "listed_before": listed(),
            "path": self.relative(self.trainer.save(root, self.progress)),
            "listed_after": listed(),
            "after": self.snapshot(f"saved{number}"),
        }
        self.entries["checkpoints"].append(entry)

    def relative(self, path: Path) -> str:
        if not isinstance(path, Path) or self.folder not in path.parents:
            raise SetupError(f"a checkpoint must be a Path under the given root, not {path!r}")
        return str(path.relative_to(self.folder))

    def evaluate(self) -> None:
        number = len(self.entries["evaluations"])
        state = self.latest or self.snapshot(f"unevaluated{number}")
        batch = self.batch(_FIRST_EVALUATION_BATCH + number)
        loss = contract.number("Trainer.evaluate", self.trainer.evaluate(batch))
        self.entries["evaluations"].append({"loss": loss, "batch": batch.index, "state": state})

    def snapshot(self, name: str, gradients: bool = False) -> str:
        trainer = self.trainer
        sections = {
            "weights": contract.tensors("weights", trainer.weights()),
            "masters": contract.tensors("master_weights", trainer.master_weights()),
            "masks": contract.tensors("masks", trainer.masks()),
            "gradients": contract.tensors("gradients", trainer.gradients() if gradients else {}),
        }
        slots = trainer.optimizer_state()
        contract.returned("Trainer.optimizer_state", slots, Mapping, "a dict of dicts of tensors")
        for slot, tensors in slots.items():
            sections[f"optimizer/{slot}"] = contract.tensors(
                f"optimizer_state()[{slot!r}]", tensors
            )
        if self.context.rank:
            sections = {"weights": sections["weights"]}
        state = State(self.folder, name, self.progress.step)
        write_tensors(state.file(self.context.rank), _flatten(sections))
        self.entries["states"][name] = {
            "step": self.progress.step,
            "position": self.progress.position,
            "loss_scale": float(trainer.loss_scale()),
        }
        self.latest = name
        return name
