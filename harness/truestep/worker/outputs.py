"""The outputs of a target's modules: from a step that is taken again, or from taps."""

from __future__ import annotations

from typing import Collection

import torch

from truestep.capture.outputs import Taps, watching
from truestep.protocol.messages import Job
from truestep.protocol.requests import Done, RecordOutputs
from truestep.protocol.tensorfile import TensorFile, write_tensors
from truestep.trace import Trace
from truestep.worker.rank import Rank
from truestep.worker.session import PreparedModel


def record_outputs(this: Rank, job: Job, request: RecordOutputs) -> Done:
    session = PreparedModel.prepare(this, job, observed=True)
    (step,) = Trace.read(request.trace).only([request.number]).steps
    assert step.before is not None
    before = TensorFile.open(step.before.file())
    weights = {**before.section("weights"), **before.section("masters")}
    session.model.load_state_dict(weights, strict=False)
    batch = session.context.workload.batch(session.spec, step.batch)
    with session.trainer() as trainer, watching(session.model) as outputs:
        trainer.run([batch], lambda loss: None)
    if this.rank == 0:
        write_tensors(request.file, outputs)
    return Done()


def tapped(session: PreparedModel, names: Collection[str]) -> Taps:
    """Tap the model before the trainer gets it. A pass of a second model gives the shapes."""
    context = session.context
    model = context.workload.build(session.spec)
    with torch.no_grad(), watching(model, last=True) as examples:
        model(context.example.micro_batches(context.replica)[-1])
    return Taps(session.model, examples, names)
