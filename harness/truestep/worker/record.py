"""Running a trainer and writing down what it does."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Mapping

from torch import Tensor
from torch.nn import Module

from truestep.capture.outputs import Taps
from truestep.capture.passes import Taper
from truestep.errors import SetupError
from truestep.protocol.feed import CurvePoint, announce
from truestep.protocol.messages import Job
from truestep.protocol.requests import TAPS_FILE, Plan, Record
from truestep.protocol.tensorfile import write_tensors
from truestep.trace import (
    TRACE_FORMAT,
    CheckpointEntry,
    EvaluationEntry,
    State,
    StateEntry,
    StepEntry,
    TraceFile,
)
from truestep.trainer import Batch, Progress, Trainer
from truestep.worker import compiled, contract
from truestep.worker.calls import CallLogger
from truestep.worker.outputs import tapped
from truestep.worker.rank import Rank
from truestep.worker.session import PreparedModel
from truestep.worker.snapshots import SnapshotWriter
from truestep.workloads.recompute import watch_recompute
from truestep.workloads.text import GptOnText

_FIRST_EVALUATION_BATCH = 1_000_000
_FIRST_DISCARDED_BATCH = 2_000_000
_VALIDATION_BATCH = 3_000_000


def record(this: Rank, job: Job, request: Record) -> TraceFile:
    with recording(this, job, request.plan, request.folder) as recorder:
        recorder.begin()
        recorder.train()
        if request.plan.export:
            recorder.trainer.export(request.folder / "export")
        if recorder.taps:
            outputs = recorder.taps.written(recorder.trainer.weights(), bool(request.plan.evaluate))
            if this.rank == 0:
                write_tensors(request.folder / TAPS_FILE, outputs)
        return recorder.finish()


@contextlib.contextmanager
def recording(
    this: Rank, job: Job, plan: Plan, folder: Path, fit: Callable[[Module], object] = id
) -> Iterator[TraceWriter]:
    """A new trainer, within the `TraceWriter` that drives it. `fit` gets the model first."""
    began, this.compile_seconds = time.monotonic(), 0.0
    session = PreparedModel.prepare(this, job, plan.observe, plan.start_from)
    weight_masks = session.context.workload.masks(session.model, session.spec.sparsity)
    writer = SnapshotWriter(session.model)
    if this.rank == 0:
        given = {
            "weights": session.model.state_dict(),
            "masks": weight_masks or session.context.momentum_masks,
        }
        writer.write(folder / "given.safetensors", given)
    taps = None if plan.taps is None else tapped(session, plan.taps)
    counts_itself = session.trainer_class.counts_recompute(job.config)
    blocks = () if counts_itself else session.context.workload.layout.blocks
    recomputed = watch_recompute(session.model, blocks)
    taper, graphs = Taper(session.model) if plan.tape else None, compiled.graphs_so_far()
    logger = CallLogger(session.model, plan.calls, this) if plan.calls else None
    fit(session.model)
    with session.trainer() as trainer:
        yield TraceWriter(
            *(this, job, plan, folder, trainer, weight_masks, recomputed),
            *(began, taper, graphs, logger, writer, taps),
        )


@dataclass
class TraceWriter:
    this: Rank
    job: Job
    plan: Plan
    folder: Path
    trainer: Trainer
    weight_masks: Mapping[str, Tensor]
    recomputed: set[str]
    began: float
    taper: Taper | None
    graphs_before: int
    logger: CallLogger | None
    writer: SnapshotWriter
    taps: Taps | None = None

    def __post_init__(self) -> None:
        self.spec, self.context = self.trainer.spec, self.trainer.context
        self.progress = self.written_at = Progress()
        self.start = "built"
        self.latest: str | None = None
        """The snapshot that shows the trainer as it is now, if there is one."""
        self.states: dict[str, StateEntry] = {}
        self.steps: list[StepEntry] = []
        self.checkpoints: list[CheckpointEntry] = []
        self.evaluations: list[EvaluationEntry] = []

    def begin(self) -> None:
        self.snapshot("built")
        resume, before = self.plan.resume, self.plan.steps_before
        if self.weight_masks and self.spec.prune_after <= (resume.step if resume else 0):
            self.start = self.prune()
        if resume:
            if discarded := range(_FIRST_DISCARDED_BATCH, _FIRST_DISCARDED_BATCH + before):
                self.trainer.run([self.batch(index) for index in discarded], lambda loss: None)
            self.load(resume.path)
            self.start = self.snapshot("loaded")

    def load(self, path: Path) -> None:
        self.progress, self.latest = self.trainer.load(path, self.plan.weights_only), None
        if not isinstance(self.progress, Progress):
            raise SetupError("Trainer.load must return the Progress that save was given")

    def train(self) -> None:
        """Train in stretches, since a stack that owns its loop can be interrupted only between."""
        plan = self.plan
        prune_at = self.spec.prune_after - self.progress.step if self.weight_masks else 0
        stops = {0, plan.steps, *plan.save, *plan.evaluate, max(0, prune_at)}
        done = 0
        for stop in sorted(stop for stop in stops if stop <= plan.steps):
            if stop > done:
                self.stretch(stop - done)
            done = stop
            if stop == prune_at and stop > 0:
                self.prune()
            for _ in range(plan.save.count(stop)):
                self.save()
            if stop in plan.evaluate:
                self.evaluate()

    def finish(self) -> TraceFile:
        final, trainer = self.latest or self.snapshot("final"), self.trainer
        counts = {"recompute": len(self.recomputed), **trainer.activity()}
        return TraceFile(
            spec=self.job.spec,
            workload=self.job.workload,
            numerics=trainer.numerics,
            features=self.job.features,
            ranks=self.this.ranks,
            start=self.start,
            final=final,
            states=self.states,
            steps=tuple(self.steps),
            checkpoints=tuple(self.checkpoints),
            evaluations=tuple(self.evaluations),
            activity={name: math.ceil(count) for name, count in counts.items()},
            compiled=compiled.has_compiled(self.job, self.graphs_before),
            notes=tuple(map(str, trainer.notes())),
            seconds={"compile": self.this.compile_seconds, "total": time.monotonic() - self.began},
            format=TRACE_FORMAT if self.writer.has_shared else 1,
        )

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
            if self.taper:
                self.taper.write(self.folder, self.progress.step, self.context.rank)
            if self.logger:
                self.logger.write(self.folder, self.progress.step, self.context.rank)
            if self.context.observed:
                self.snapshot(f"step{self.progress.step}", gradients=True)
            loss = None if loss is None else contract.number("a step", loss)
            self.steps.append(
                StepEntry(self.progress.step, index, loss, seconds, before, self.latest)
            )
            self.announce("train", loss)
            if self.logger and self.progress.step < last:
                self.logger.step = self.progress.step + 1
            began = time.monotonic()

        with contextlib.ExitStack() as stack:
            if self.taper:
                stack.enter_context(self.taper.running())
            if self.logger:
                stack.enter_context(self.logger.running(self.progress.step + 1))
            self.trainer.run(batches, after_step)
        if self.progress.step != last:
            raise SetupError(
                f"Trainer.run was given {count} batches and called after_step "
                f"{count + self.progress.step - last} times; call it once for each"
            )

    def batch(self, index: int) -> Batch:
        return self.kept(self.context.workload.batch(self.spec, index))

    def kept(self, batch: Batch) -> Batch:
        if self.context.rank == 0:
            write_tensors(self.folder / f"batch{batch.index}.safetensors", batch.inputs)
        return batch

    def prune(self) -> str:
        self.trainer.prune(self.weight_masks)
        return self.snapshot("pruned")

    def save(self) -> None:
        root = self.folder / "checkpoints"
        root.mkdir(exist_ok=True)

        def listed() -> tuple[str, ...] | None:
            if not self.plan.listing:
                return None
            return tuple(map(self.relative, self.trainer.checkpoints(root)))

        number = len(self.checkpoints)
        entry = CheckpointEntry(
            before=self.latest or self.snapshot(f"unsaved{number}"),
            listed_before=listed(),
            path=self.relative(self.trainer.save(root, self.progress)),
            listed_after=listed(),
            after=self.snapshot(f"saved{number}"),
        )
        self.checkpoints.append(entry)

    def relative(self, path: Path) -> str:
        if not isinstance(path, Path) or self.folder not in path.parents:
            raise SetupError(f"a checkpoint must be a Path under the given root, not {path!r}")
        return str(path.relative_to(self.folder))

    def evaluate(self) -> None:
        number, workload = len(self.evaluations), self.context.workload
        state = self.latest or self.snapshot(f"unevaluated{number}")
        if self.plan.validates:
            assert isinstance(workload, GptOnText)
            rows = workload.validation_batch(self.spec).inputs
            batch = self.kept(Batch(_VALIDATION_BATCH, rows, self.spec))
        else:
            batch = self.batch(_FIRST_EVALUATION_BATCH + number)
        loss = contract.number("Trainer.evaluate", self.trainer.evaluate(batch))
        self.evaluations.append(EvaluationEntry(loss, batch.index, state))
        self.announce("validation", loss)

    def announce(self, curve: str, loss: float | None) -> None:
        if self.plan.feed:
            point = CurvePoint(curve, self.progress.step, loss)
            announce(self.plan.feed, point, self.this.rank, self.this.ranks)

    def snapshot(self, name: str, gradients: bool = False) -> str:
        trainer = self.trainer
        sections = {
            "weights": contract.tensors("weights", trainer.weights()),
            "masters": contract.tensors("master_weights", trainer.master_weights()),
            "masks": contract.tensors("masks", trainer.masks()),
            "gradients": contract.tensors("gradients", trainer.gradients() if gradients else {}),
        }
        if self.taps:
            sections["weights"] = self.taps.without(sections["weights"])
        slots = trainer.optimizer_state()
        contract.returned("Trainer.optimizer_state", slots, Mapping, "a dict of dicts of tensors")
        for slot, tensors in slots.items():
            sections[f"optimizer/{slot}"] = contract.tensors(
                f"optimizer_state()[{slot!r}]", tensors
            )
        if self.context.rank:
            sections = {"weights": sections["weights"]}
        state = State(self.folder, name, self.progress.step)
        self.writer.write(state.file(self.context.rank), sections, self.progress != self.written_at)
        self.written_at = self.progress
        scale = float(trainer.loss_scale())
        self.states[name] = StateEntry(self.progress.step, self.progress.position, scale)
        self.latest = name
        return name
