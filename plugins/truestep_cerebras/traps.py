"""Uses of the SDK that the trainer avoids, since they go wrong in silence.

Each is a known failure, so the summary warns of it until a release mends it.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from truestep import Context, RunSpec, Workload
from truestep_cerebras import sdk
from truestep_cerebras.job import JobFailed
from truestep_cerebras.runner import batches, new_trainer, without_a_step
from truestep_cerebras.sdk import cstorch

_ROWS = torch.linspace(-1, 1, 32).reshape(4, 8)


def _compare(got: Tensor, right: Tensor) -> dict[str, float]:
    got, right = got.detach().double().flatten(), right.detach().double().flatten()
    error, factor = (got - right).norm() / right.norm(), got.dot(right) / right.dot(right)
    return {"error": float(error), "factor": float(factor)}


def _model(context: Context, seed: int = 0) -> Any:
    sdk.cpu_backend(context.scratch / "artifacts")
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8, bias=False))
    cstorch.compile(model, cstorch.backend())
    return model


def _take_a_step(step: Callable[[Tensor], Any]) -> None:
    loader = cstorch.utils.data.DataLoader(lambda: [_ROWS])
    for rows in cstorch.utils.data.DataExecutor(loader, num_steps=1):
        cstorch.trace(step)(rows)


def _saved(context: Context, name: str, state: Mapping[str, Any]) -> str:
    cstorch.save(state, str(context.scratch / name))
    return str(context.scratch / name)


def mask_before_the_first_run(context: Context, spec: RunSpec) -> dict[str, float]:
    first, second = _model(context), _model(context)
    algorithms = [cstorch.sparse.Static(0.5) for _ in range(2)]
    algorithms[0].apply(first)
    algorithms[1].apply(second)
    second.load_state_dict(cstorch.load(_saved(context, "early.mdl", first.state_dict())))
    _take_a_step(second)
    return _compare(second[0].weight_mask.sum(), torch.tensor(32))


def mask_through_the_parent(context: Context, spec: RunSpec) -> dict[str, float]:
    model, mask = _model(context), torch.arange(64).reshape(8, 8) % 2 == 0
    sparsity = cstorch.sparse.Static(0.5)
    sparsity.apply(model[0])
    model.load_state_dict({**model.state_dict(), "0.weight_mask": mask})
    _take_a_step(model)
    fits = int(model[0].weight_mask.sum()) == 32
    return {**_compare(model[0].weight_mask, mask), "fits_cause": fits}


def file_overwritten_after_a_load(context: Context, spec: RunSpec) -> dict[str, float]:
    first, second = (_model(context, seed).state_dict() for seed in (0, 1))
    file, other = _saved(context, "first.mdl", first), _saved(context, "second.mdl", second)
    loaded = cstorch.load(file)
    Path(file).write_bytes(Path(other).read_bytes())
    weight = loaded["0.weight"].detach().clone()
    fits = _compare(weight, second["0.weight"])["error"] == 0
    return {**_compare(weight, first["0.weight"]), "fits_cause": fits}


def adam_state_from_torch(context: Context, spec: RunSpec) -> dict[str, float]:
    model = _model(context)
    model(_ROWS).square().mean().backward()
    theirs, own, converted = (
        kind(model.parameters()) for kind in (torch.optim.AdamW, *[cstorch.optim.AdamW] * 2)
    )
    for _ in range(3):
        theirs.step()
        own.step()
    state = {**theirs.state_dict(), "param_groups": own.state_dict()["param_groups"]}
    converted.load_state_dict(state)
    return _compare(*(each.state[model[0].weight]["beta1_power"] for each in (converted, own)))


def sgd_with_dampening(context: Context, spec: RunSpec) -> dict[str, float]:
    moves = []
    for kind in (cstorch.optim.SGD, torch.optim.SGD):
        weight = _model(context)[0].weight
        nn.init.zeros_(weight)
        weight.grad = torch.ones_like(weight)
        kind([weight], lr=1.0, momentum=0.9, dampening=0.5).step()
        moves.append(weight)
    return _compare(*moves)


def loss_scale_on_the_cpu(context: Context, spec: RunSpec) -> dict[str, float]:
    model = _model(context)
    (right,) = torch.autograd.grad(model(_ROWS).square().mean(), model[0].weight)
    optimizer = cstorch.optim.SGD(model.parameters(), lr=0.1)
    backend = cstorch.backend()._impl
    # A scaler changes every optimizer that the backend knows, and stays registered for good.
    for other in [known for known in backend.optimizer_registry if known is not optimizer]:
        backend.unregister_optimizer(other)
    scaler = cstorch.amp.GradScaler(loss_scale=1024.0)
    backend.grad_scaler_registry.remove(scaler)
    scaler.scale(model(_ROWS).square().mean()).backward()
    scaler.unscale_(optimizer)
    return _compare(model[0].weight.grad, right)


class _Interpolation(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return torch.lerp(rows, rows * self.weight[0], 0.5).sum()


class Unlowerable(Workload):
    """It traces, and then `lerp` has no form in Cerebras's IR."""

    def module(self, spec: RunSpec) -> nn.Module:
        return _Interpolation(8, 1, bias=False)

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {"rows": torch.randn(count, 8, generator=generator)}


def failed_lowering(context: Context, spec: RunSpec) -> str:
    """How validate-only ends with the PATH of an activated environment."""
    context = dataclasses.replace(context, workload=Unlowerable())
    trainer = new_trainer(context, spec)
    job = trainer.new_job(batches(context, spec, 1))
    trainer.hand_over(job)
    try:
        job.carry_out_apart(os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
    except JobFailed as failure:
        return str(failure)
    return ""


class _Detachment(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        if self.weight.detach().requires_grad:
            raise RuntimeError("it stays attached")
        return (rows * self.weight).sum()


class Detaching(Unlowerable):
    def module(self, spec: RunSpec) -> nn.Module:
        return _Detachment(8, 1, bias=False)


def detached_weight(context: Context, spec: RunSpec) -> str:
    """Why a step that detaches a weight stopped, if it did."""
    context = dataclasses.replace(context, workload=Detaching())
    return str(without_a_step(context, spec).get("rejected", ""))
