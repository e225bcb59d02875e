"""Probing what a model's predictions see, with the target's own kernels."""

from __future__ import annotations

import dataclasses

from truestep.capture.meaning.influence import probe
from truestep.capture.pieces.setting import Conditions
from truestep.errors import Unsupported
from truestep.protocol.influence import LATER, Influence, ProbeInfluence
from truestep.protocol.messages import Job
from truestep.worker.rank import Rank
from truestep.worker.session import PreparedModel


def probe_influence(this: Rank, job: Job, request: ProbeInfluence) -> Influence:
    if this.ranks > 1:
        raise Unsupported("what predictions see is probed on one rank only")
    session = PreparedModel.prepare(this, job, observed=True)
    batch, name = session.context.example, type(session.model).__name__
    with session.trainer() as trainer:
        draws = Conditions(())

        def evaluate() -> None:
            with draws.restored():
                trainer.evaluate(batch)

        found = probe(session.model, evaluate, batch.micro_batches(session.context.replica)[-1])
    allowed = LATER if session.context.workload.reads_ahead else ""
    leaks = tuple(leak for leak in found.leaks if leak.question != allowed)
    return dataclasses.replace(found, model=name, leaks=leaks)
