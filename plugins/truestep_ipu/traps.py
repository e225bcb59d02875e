"""PopTorch's faults, provoked in the worker for checks/test_traps.py.

Each function gives what it found, the right value, and the value that the known fault predicts.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from truestep import Context, RunSpec, Unsupported
from truestep_ipu import backend, waiting
from truestep_ipu.trainer import IpuTrainer


def strided_weight(context: Context, spec: RunSpec) -> list[float | None]:
    def first_loss(laid_out: Callable[[Tensor], Tensor]) -> float | None:
        losses: list[float | None] = []
        with contextlib.closing(IpuTrainer(context.workload.build(spec), spec, context)) as trainer:
            weight = trainer.model.get_parameter("head.weight")
            weight.data = laid_out(weight.data.clone())
            trainer.executor.copyWeightsToDevice()
            trainer.run([context.example], losses.append)
        return losses[0]

    return [
        first_loss(lambda weight: weight.t().contiguous().t()),
        first_loss(lambda weight: weight),
        first_loss(lambda weight: weight.t().contiguous().view(weight.shape)),
    ]


def integer_buffer(context: Context, spec: RunSpec) -> list[float]:
    model = _Mean(context, nn.BatchNorm1d(2))
    with _compiled(context, model, rows := torch.eye(2)) as executor:
        executor(rows)
        executor.copyWeightsToHost()
    return [float(model.get_buffer("layer.num_batches_tracked")), 1.0, 0.0]


def unscaling_in_fp16(context: Context, spec: RunSpec) -> list[float]:
    """The gradient is 2^-26, which fp16 holds only while it has the loss scale."""
    model = _Mean(context, nn.Linear(1, 1, bias=False), 2.0**-13).half()
    settings = {"lr": 0.125, "betas": (0.5, 0.5), "loss_scaling": 2.0**13}
    optimizer = model.poptorch.optim.AdamW(model.parameters(), **settings)
    rows = torch.full((1, 1), 2.0**-13).half()
    with _compiled(context, model, rows, optimizer) as executor:
        executor(rows)
        moment = optimizer.state_dict()["ipu_state"]["Accl1___layer.weight"]
    return [float(moment), 2.0**-27, 0.0]


def changed_constant(context: Context, spec: RunSpec) -> list[float]:
    if backend.load(context.options["backend"])[0] == "ipu_model":
        raise Unsupported("the IPU Model has no cache")
    for factor in (2.0, 3.0):
        model = _Mean(context, nn.PReLU(), factor)
        with _compiled(context, model, rows := torch.ones(1, 1), cached=True) as executor:
            output = float(executor(rows))
    return [output, 3.0, 2.0]


class _Mean(nn.Module):
    def __init__(self, context: Context, layer: nn.Module, factor: float = 1.0) -> None:
        super().__init__()
        self.layer, self.factor, self.asked = layer, factor, context.options["backend"]

    @property
    def poptorch(self) -> Any:
        return backend.load(self.asked)[1]

    def forward(self, rows: Tensor) -> Any:
        return self.poptorch.identity_loss(self.layer(rows) * self.factor, "mean")


@contextlib.contextmanager
def _compiled(
    context: Context, model: _Mean, rows: Tensor, optimizer: Any = None, cached: bool = False
) -> Iterator[Any]:
    name, poptorch = backend.load(model.asked)
    options = poptorch.Options().useIpuModel(name == "ipu_model")
    options.enableExecutableCaching(str(context.scratch / "cache") if cached else None)
    executor = poptorch.trainingModel(model, options, optimizer)
    try:
        waiting.compile_when_free(poptorch, context, lambda: executor.compile(rows))
        yield executor
    finally:
        executor.destroy()
