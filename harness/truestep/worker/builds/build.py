"""One build: a step of the model of many calls, and a log of what each call gave."""

from __future__ import annotations

import dataclasses
import sys
import traceback
from typing import Mapping

import torch
from torch import Tensor

from truestep.capture.tape.places import ON_THE_TOUR
from truestep.capture.tape.samples import Sample, Samples, StoredCalls, Value
from truestep.errors import SetupError, Unsupported
from truestep.protocol.builds import Build, Built
from truestep.protocol.messages import Job
from truestep.trainer import Trainer
from truestep.worker import contract
from truestep.worker.builds.choice import stored_value
from truestep.worker.builds.model import ManyCalls, PlannedCall, read_plan, reason_of
from truestep.worker.rank import Rank
from truestep.worker.session import PreparedModel

_MOST_TOLD = 100_000
_ENDS_THE_PROCESS = (SetupError, getattr(torch, "AcceleratorError", SetupError))


def build(this: Rank, job: Job, request: Build) -> Built:
    session = PreparedModel.prepare(this, job, observed=True)
    model, escapes = session.model, _escapes()
    assert isinstance(model, ManyCalls)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    try:
        with session.trainer() as trainer:
            trainer.run([session.context.example], lambda loss: None)
            shown, device = _gradients(trainer, before, job.features)
    except _ENDS_THE_PROCESS:
        raise
    except Exception as error:
        traceback.print_exc()
        return Built(reason_of(error), traceback.format_exc()[-_MOST_TOLD:])
    if _escapes() > escapes:
        return Built("torch.compile left it to run eagerly")
    if trainer.numerics.storage != "fp32":
        raise Unsupported("results are read through float32 weights, which it does not keep")
    if this.rank == 0:
        forward, backward = read_plan(request.plan)
        contents: dict[str, Tensor] = {}
        samples = [
            # As on the tour, a fault that plain torch has too says nothing of the stack.
            dataclasses.replace(
                sample, where=ON_THE_TOUR, way=request.way, repeat_with=trainer.repeat_with
            )
            for call in model.calls
            for sample in _samples(call, shown, model.misshapen, device, contents)
        ]
        for name in {name for sample in samples for name in sample.contents()} - set(contents):
            contents[name] = (forward if name in forward.contents else backward).contents[name]
        StoredCalls(Samples(tuple(samples)), contents).write(request.log)
    return Built()


def _escapes() -> int:
    """How often torch.compile has broken a graph or given up a function, whoever called it."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0
    counters = utils.counters
    given_up = counters["frames"]["total"] - counters["frames"]["ok"]
    return int(sum(counters["graph_break"].values()) + given_up)


def _gradients(
    trainer: Trainer, before: Mapping[str, Tensor], features: tuple[str, ...]
) -> tuple[dict[str, Tensor], str]:
    """The gradients on the CPU, and the kind of device that had them."""
    is_shown = "gradients" in features
    tensors = contract.tensors("gradients", trainer.gradients() if is_shown else trainer.weights())
    found = {name: tensors[name].detach().cpu().float() for name in before if name in tensors}
    if not is_shown:  # the rate is so large a power of two that the step loses nothing
        found = {name: (before[name] - own) / trainer.spec.rate for name, own in found.items()}
    shown = {name: found.get(name, torch.zeros(own.shape)) for name, own in before.items()}
    return shown, next((tensor.device.type for tensor in tensors.values()), "cpu")


def _samples(
    call: PlannedCall,
    shown: Mapping[str, Tensor],
    misshapen: Mapping[str, tuple[int, ...]],
    device: str,
    contents: dict[str, Tensor],
) -> list[Sample]:
    """The call and its gradients, with what the target gave in place of the CPU's results."""

    def read(name: str, like: Value) -> Value:
        tensor = shown[name].contiguous()
        if name in misshapen:
            tensor = torch.zeros(misshapen[name])
        elif like.type.is_complex:
            tensor = torch.view_as_complex(tensor.clone())
        elif not like.type.is_floating_point:
            tensor = tensor.round()
        return dataclasses.replace(stored_value(tensor.to(like.type), contents), device=device)

    names = iter(call.results)
    results = tuple(like and read(next(names), like) for like in call.forward.outputs)
    samples = [dataclasses.replace(call.forward, outputs=results)]
    if call.wanted and not misshapen.keys() & call.results.keys():
        likes = filter(None, call.backward.outputs)
        gradients = tuple(map(read, call.wanted, likes))
        samples.append(dataclasses.replace(call.backward, outputs=gradients))
    return samples
