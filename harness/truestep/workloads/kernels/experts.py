"""A mixture of experts with an auxiliary loss. No shape depends on the data, so it compiles."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Layout, Workload, spread_weights, widen

FEATURES, WIDTH, INNER, CLASSES = 263, 11, 17, 5
EXPERTS, CHOSEN, LENGTH = 6, 2, 131


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.empty(EXPERTS, WIDTH, INNER))
        self.down = nn.Parameter(torch.empty(EXPERTS, INNER, WIDTH))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens with their experts' results added, and the loss that balances the load."""
        odds = widen(self.router(tokens)).softmax(-1)
        weights, choices = odds.topk(CHOSEN)
        experts = choices.flatten()
        owners = torch.arange(len(experts), device=tokens.device) // CHOSEN
        inner = F.gelu(torch.bmm(tokens.index_select(0, owners)[:, None], self.up[experts]))
        results = torch.bmm(inner, self.down[experts])[:, 0] * weights.reshape(-1, 1)
        load = odds.new_zeros(EXPERTS).scatter_add(0, experts, odds.new_ones(len(experts)))
        balance = EXPERTS * (load / len(experts) * odds.mean(0)).sum()
        return tokens.index_add(0, owners, results.to(tokens.dtype)), balance


class ExpertsModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.mixture = Mixture()

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        tokens = self.stem(features.to(self.stem.weight.dtype)).flatten(0, 1)
        mixed, balance = self.mixture(tokens)
        loss: Tensor = F.cross_entropy(widen(self.head(mixed)), labels.flatten()) + 0.1 * balance
        return loss


class Experts(Workload):
    layout = Layout(maskable=("stem.weight", "head.weight"))
    smooth = False

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(ExpertsModel())

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {
            "features": torch.randn(count, LENGTH, FEATURES, generator=generator),
            "labels": torch.randint(CLASSES, (count, LENGTH), generator=generator),
        }
