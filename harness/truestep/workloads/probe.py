"""Probes: the loss is sum(weight × input), so the gradient is the input, less what is dropped."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Layout, Workload, widen

_SHAPES = {"matrix": (11, 7), "vector": (13,), "faint": (5, 9)}
# Gradients of about the size of Adam's eps show where it is added.
_GRADIENT_SIZES = {"matrix": 1.0, "vector": 0.25, "faint": 2.0**-16}


class Product(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) * 0.25)

    def forward(self, inputs: Tensor) -> Tensor:
        weight = widen(self.weight)
        return (weight * inputs.to(weight.dtype)).sum() / len(inputs)


class ProbeModel(nn.ModuleDict):
    def forward(self, **inputs: Tensor) -> Tensor:
        return torch.stack([product(inputs[name]) for name, product in self.items()]).sum()


class Probe(Workload):
    layout = Layout(maskable=("matrix.weight", "faint.weight"))
    known_gradient = True

    def module(self, spec: RunSpec) -> nn.Module:
        return ProbeModel({name: Product(shape) for name, shape in _SHAPES.items()})

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows = {}
        for name, shape in _SHAPES.items():
            # The rows of a step share their signs, so that their sum does not cancel.
            signs = torch.randint(2, shape, generator=generator) * 2 - 1
            sizes = torch.randint(1, 17, (count, *shape), generator=generator) / 16
            rows[name] = signs * sizes * _GRADIENT_SIZES[name]
        return rows


class DroppedProduct(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(96, 96) * 0.25)
        self.dropout = nn.Dropout(rate)

    def forward(self, rows: Tensor) -> Tensor:
        weight = widen(self.weight)
        kept: Tensor = self.dropout(weight * rows.to(weight.dtype))
        return kept.sum() / len(rows)


class DropoutProbeModel(nn.ModuleDict):
    def forward(self, rows: Tensor) -> Tensor:
        return torch.stack([product(rows) for product in self.values()]).sum()


class DropoutProbe(Workload):
    layout = Layout(maskable=("first.weight", "second.weight"))

    def module(self, spec: RunSpec) -> nn.Module:
        return DropoutProbeModel({n: DroppedProduct(spec.dropout) for n in ("first", "second")})

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {"rows": 1 + torch.rand((count, 1, 1), generator=generator) / 8}
