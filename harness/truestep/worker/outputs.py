"""The outputs of a model's modules, for a stack that runs the model's own Python."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import Tensor, nn

from truestep.protocol.messages import Job
from truestep.protocol.requests import Done, RecordOutputs
from truestep.protocol.tensorfile import TensorFile, write_tensors
from truestep.trace import Trace
from truestep.worker.rank import Rank
from truestep.worker.session import Session


@contextlib.contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Each module's first output, in the order in which they were finished."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, output: Any) -> None:
        output = output[0] if isinstance(output, (tuple, list)) and output else output
        if name and isinstance(output, Tensor) and output.is_floating_point():
            outputs.setdefault(name, output.detach().to("cpu", copy=True))

    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
        for name, module in model.named_modules()
    ]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()


def record_outputs(this: Rank, job: Job, request: RecordOutputs) -> Done:
    session = Session.prepare(this, job, observed=True)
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
