"""The request that repeats a step of the target, and writes the outputs of its modules."""

from __future__ import annotations

from truestep.capture.outputs import watching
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
