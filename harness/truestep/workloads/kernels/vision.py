"""A vision network: strided, grouped and padded convolution, pooling, GroupNorm and upsampling."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Layout, Workload, spread_weights, widen

HEIGHT, WIDTH, CHANNELS, CLASSES = 21, 27, 6, 5


class VisionModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.strided = nn.Conv2d(3, CHANNELS, 3, stride=2, padding=1)
        self.norm = nn.GroupNorm(2, CHANNELS)
        self.grouped = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=3)
        self.head = nn.Linear(CHANNELS * 6 * 8, CLASSES)

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        hidden = self.norm(self.strided(pixels.to(self.strided.weight.dtype)))
        # The windows overlap, and come before the ReLU, whose zeros would all tie.
        hidden = F.relu(F.max_pool2d(hidden, 3, stride=2, padding=1))
        hidden = F.interpolate(widen(hidden), (13, 17), mode="bilinear").to(hidden.dtype)
        hidden = F.avg_pool2d(self.grouped(hidden).tanh(), 3, stride=2)
        return F.cross_entropy(widen(self.head(hidden.flatten(1))), labels)


class Vision(Workload):
    layout = Layout(maskable=("grouped.weight", "head.weight"))
    smooth = False

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(VisionModel())

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {
            "pixels": torch.randn(count, 3, HEIGHT, WIDTH, generator=generator),
            "labels": torch.randint(CLASSES, (count,), generator=generator),
        }


class EdgesModel(nn.Module):
    """Each last window hangs over the edge, where it has fewer elements to divide by."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 2)
        self.head = nn.Linear(CHANNELS * 5 * 7, CLASSES)

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        hidden = self.stem(pixels.to(self.stem.weight.dtype)).tanh()
        hidden = F.avg_pool2d(hidden, 3, stride=2, ceil_mode=True)
        hidden = F.max_pool2d(hidden, 2, ceil_mode=True)
        return F.cross_entropy(widen(self.head(hidden.flatten(1))), labels)


class Edges(Vision):
    layout = Layout(maskable=("stem.weight", "head.weight"))

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(EdgesModel())
