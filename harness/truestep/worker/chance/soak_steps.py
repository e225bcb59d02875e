"""Taking one step over and over, on any trainer, and keeping the results that differ most."""

from __future__ import annotations

import time
from typing import Mapping

import torch
from torch import Tensor

from truestep.protocol.chance import Soaked, SoakSteps
from truestep.protocol.messages import Job
from truestep.protocol.requests import Plan
from truestep.trace import State, StateEntry, StepEntry
from truestep.trainer import Progress
from truestep.worker.chance.spread import Spread
from truestep.worker.rank import Rank
from truestep.worker.record import TraceWriter, recording


def soak_steps(this: Rank, job: Job, request: SoakSteps) -> Soaked:
    with recording(this, job, Plan(), request.folder) as writer:
        writer.begin()
        trainer, batch, repeats = writer.trainer, writer.batch(0), _Repeats(writer, request.reloads)
        if request.reloads:
            (root := job.scratch / "start").mkdir(exist_ok=True)
            start = trainer.save(root, Progress())
            for _ in range(request.count):
                trainer.run([batch], repeats.after_step)
                trainer.load(start, False)
        else:
            trainer.run([batch] * request.count, repeats.after_step)
        seconds, spread = time.monotonic() - repeats.began, repeats.spread
        assert spread is not None
        counts = {"": spread.tries}, {"": spread.differing}, {"": spread.outliers()}
        return Soaked(writer.finish(), seconds, *counts)


class _Repeats:
    """Writes each repeat as a step that starts from the built weights, numbered by its turn."""

    def __init__(self, writer: TraceWriter, reloads: bool) -> None:
        self._writer, self._reloads = writer, reloads
        self.spread: Spread | None = None
        self.began = 0.0
        self._state: dict[str, Mapping[str, Tensor]] = {}

    def after_step(self, loss: float | None) -> None:
        writer, trainer = self._writer, self._writer.trainer
        # Every rank reads the same things each time, since reading may take a collective.
        if self._reloads or self.spread is None:
            self._state.update(weights=trainer.weights(), masters=trainer.master_weights())
        self._state["gradients"] = trainer.gradients()
        compared = self._state.values() if self._reloads else [self._state["gradients"]]
        result = [tensor.detach() for section in compared for tensor in section.values()]
        result += [] if loss is None else [torch.tensor(float(loss), dtype=torch.float64)]
        if self.spread is None:
            self.spread, is_kept = Spread([tensor.clone() for tensor in result]), True
            self._state = {
                section: {name: tensor.detach().cpu().clone() for name, tensor in named.items()}
                for section, named in self._state.items()
            }
            self.began = time.monotonic()  # the first step may have been compiled
        else:
            is_kept = self.spread.add(result)
        number = self.spread.tries
        name = f"step{number}" if is_kept and writer.this.rank == 0 else None
        if name:
            writer.writer.write(State(writer.folder, name, number).file(), self._state)
            writer.states[name] = StateEntry(number, 1, float(trainer.loss_scale()))
        loss = None if loss is None else float(loss)
        writer.steps.append(StepEntry(number, 0, loss, 0.0, writer.start, name))
