"""The first module whose output differs, for a stack that runs the model's own Python."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from truestep.reference import states
from truestep.reference.floors import Gauge, distance, settle
from truestep.reference.model import CpuModel
from truestep.tensorfile import TensorFile, write_tensors
from truestep.toolkit import DTYPES
from truestep.trace import Step, Trace
from truestep.trainer import Batch
from truestep.worker.serve import Rank
from truestep.worker.session import Session

_FILE = "outputs.safetensors"


@contextlib.contextmanager
def _watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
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


def _step(folder: str, number: int) -> Step:
    return next(step for step in Trace.read(Path(folder)).steps if step.number == number)


def record_outputs(this: Rank, job: Mapping[str, Any], folder: str, number: int) -> None:
    """On the target: take that step again, from the weights that it had."""
    session, step = Session.prepare(this, job, observed=True), _step(folder, number)
    session.model.load_state_dict(dict(states.updated_weights(step.before)), strict=False)
    batch = session.context.workload.batch(session.spec, step.batch)
    with session.trainer() as trainer, _watching(session.model) as outputs:
        trainer.run([batch], lambda loss: None)
    if this.rank == 0:
        write_tensors(Path(folder, _FILE), outputs)


def first_to_differ(this: Rank, folder: str, number: int) -> dict[str, str] | None:
    """On the reference: the module, and the likely cause."""
    cpu, step = CpuModel(Trace.read(Path(folder)), this.threads), _step(folder, number)
    shown, weights = TensorFile.open(Path(folder, _FILE)), states.tensors(step.before, "weights")
    spec = dataclasses.replace(cpu.spec, accumulation=1, replicas=1)
    batch = Batch(step.batch, cpu.batch(step.batch).micro_batches()[0], spec)

    def outputs(twin: int | None) -> dict[str, Tensor]:
        with _watching(cpu.skeleton(twin)) as found:
            cpu.replay(weights, batch, twin=twin)
        return found

    exact = outputs(None)
    gauges = [
        Gauge.measure("forward", number, name, shown[name], right)
        for name, right in exact.items()
        if name in shown and shown[name].shape == right.shape and torch.isfinite(right).all()
    ]

    def run_twin(twin: int) -> None:
        noisy = outputs(twin)
        for gauge in gauges:
            gauge.widen(distance(noisy[gauge.name], exact[gauge.name]))

    settle(gauges, run_twin, cpu.workload.smooth)
    if (name := next((g.name for g in gauges if g.over and not g.in_doubt), None)) is None:
        return None
    cause = f"the forward pass goes wrong in {name}, or in what feeds it"
    for narrow in ("fp16", "bf16") if cpu.numerics.compute == "fp32" else ():
        if states.identical(shown[name], shown[name].to(DTYPES[narrow])):
            cause = f"the output of {name} has passed through {narrow}"
    return {"module": name, "cause": cause}
