"""Hundreds of steps, of which only the losses are kept. Each is announced as it comes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

from truestep.errors import SetupError
from truestep.protocol.feed import Point, announce
from truestep.trainer import Progress
from truestep.worker.serve import Rank
from truestep.worker.session import Session
from truestep.workloads.text import GptOnText


def train(
    this: Rank,
    job: Mapping[str, Any],
    first: int,
    last: int,
    evaluate_at: Sequence[int],
    feed: str,
    load: str | None = None,
    save_under: str | None = None,
) -> dict[str, Any]:
    """Take a new trainer from step `first` to step `last`, and return this rank's points."""
    session = Session.prepare(this, job, observed=False)
    spec, workload = session.spec, session.context.workload
    assert isinstance(workload, GptOnText)
    points: list[Point] = []
    done = first

    def note(curve: str, loss: float | None) -> None:
        points.append(Point(curve, done, None if loss is None else float(loss)))
        announce(Path(feed), points[-1], this.rank, this.ranks)

    def after_step(loss: float | None) -> None:
        nonlocal done
        done += 1
        note("train", loss)

    with session.trainer() as trainer:
        # The data goes on from where the checkpoint says, which is on trial too.
        resumed = trainer.load(Path(load), weights_only=False) if load else Progress()
        if not isinstance(resumed, Progress):
            raise SetupError("Trainer.load must return the Progress that save was given")
        for stop in sorted({last, *(step for step in evaluate_at if first < step < last)}):
            indices = [resumed.position + step - first for step in range(done, stop)]
            trainer.run([workload.batch(spec, index) for index in indices], after_step)
            if done != stop:
                raise SetupError("Trainer.run must call after_step once for each batch")
            if stop in evaluate_at:
                note("validation", trainer.evaluate(workload.validation_batch(spec)))
        saved = None
        if save_under:
            saved = str(trainer.save(Path(save_under), Progress(last, last)))
        return {"points": points, "checkpoint": saved}
