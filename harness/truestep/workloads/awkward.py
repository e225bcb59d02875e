"""Small networks made of the parts that training stacks get wrong."""

from __future__ import annotations

from typing import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Chain, Layout, Stage, Workload, spread_weights, widen

# Odd sizes, so that nothing divides by the number of ranks.
FEATURES, WIDTH, LENGTH, CLASSES = 7, 13, 9, 5
# The padding row lies in the second half of a table that is split in two.
KINDS, PADDING_KIND = 10, 7


class BatchNorm(nn.BatchNorm1d):
    """Works in the type of its statistics, which a 16-bit stack may keep in float32."""

    def forward(self, hidden: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        assert mean is not None
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        weight, bias = self.weight.to(mean.dtype), self.bias.to(mean.dtype)
        flat = hidden.flatten(0, 1).to(mean.dtype)
        flat = F.batch_norm(flat, mean, variance, weight, bias, self.training, 0.1, self.eps)
        return flat.to(hidden.dtype).view_as(hidden)


class NormedBlock(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm = BatchNorm(WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        change: Tensor = self.dropout(self.norm(self.mix(self.frozen(hidden).tanh())).tanh())
        return hidden + change


class TwiceBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.reused = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        change: Tensor = self.reused(F.silu(self.reused(hidden)))
        return hidden + change


class Stem(nn.Module):
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", 1.7 ** -torch.arange(float(FEATURES)) * 3.01)
        self.project = nn.Linear(FEATURES, WIDTH)
        self.table = nn.Embedding(KINDS, WIDTH, padding_idx=PADDING_KIND)
        self.unused = nn.Linear(WIDTH, 3)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        waves = (inputs["features"].to(self.frequencies.dtype) * self.frequencies).sin()
        hidden = self.project(waves.to(self.project.weight.dtype))
        return torch.add(hidden, self.table(inputs["kinds"]))


class AwkwardModel(Chain):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.stem = Stem()
        self.blocks = nn.ModuleList([NormedBlock(dropout), TwiceBlock()])
        self.head = nn.Linear(WIDTH, CLASSES)
        self.head.weight = nn.Parameter(torch.empty(WIDTH, CLASSES).t())  # not contiguous

    def stages(self) -> list[Stage]:
        return [Stage(name) for name in ("stem", "blocks.0", "blocks.1", "head")]

    def score(self, output: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return F.cross_entropy(widen(output).flatten(0, 1), inputs["labels"].flatten())


class Awkward(Workload):
    layout = Layout(
        blocks=("blocks.0", "blocks.1"),
        after_blocks="head",
        embedding="stem.table",
        maskable=("blocks.0.mix.weight", "blocks.1.reused.weight"),
        unused=True,
    )

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(AwkwardModel(spec.dropout))

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {
            "features": torch.randn(count, LENGTH, FEATURES, generator=generator),
            "kinds": torch.randint(KINDS, (count, LENGTH), generator=generator),
            "labels": torch.randint(CLASSES, (count, LENGTH), generator=generator),
        }


class BranchingModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.sometimes = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, features: Tensor, labels: Tensor, detour: Tensor) -> Tensor:
        hidden = self.stem(features.to(self.stem.weight.dtype)).tanh()
        if detour.any():
            hidden = hidden + self.sometimes(hidden).tanh()
        return F.cross_entropy(widen(self.head(hidden)).flatten(0, 1), labels.flatten())


class Branching(Awkward):
    layout = Layout(maskable=("stem.weight", "head.weight"), unused=True)

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(BranchingModel())

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        detour = torch.full((count,), index % 2 == 0, dtype=torch.int32)
        rows = super().rows(count, index, generator)
        return {"features": rows["features"], "labels": rows["labels"], "detour": detour}
