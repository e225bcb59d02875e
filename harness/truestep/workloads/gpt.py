"""A GPT in plain torch, so that a target needs no other library."""

from __future__ import annotations

from typing import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Chain, Layout, Stage, Workload, spread_weights, widen

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 96, 12, 32, 2, 2


def causal_attention(qkv: Tensor, scale: float, dropout: nn.Module) -> Tensor:
    rows, length, _ = qkv.shape
    query, key, value = qkv.reshape(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    positions = torch.arange(length, device=qkv.device)
    # -1e4 fits in fp16, and its exponential is zero in every type.
    scores = (query @ key.transpose(-1, -2) * scale).masked_fill(
        positions[:, None] < positions, -1e4
    )
    mixed: Tensor = dropout(scores.softmax(-1)) @ value
    return mixed.transpose(1, 2).reshape(rows, length, -1)


class Block(nn.Module):
    def __init__(
        self,
        dropout: nn.Module,
        linear: type[nn.Linear] = nn.Linear,
        norm: type[nn.LayerNorm] = nn.LayerNorm,
    ) -> None:
        super().__init__()
        self.attention_norm = norm(WIDTH)
        self.qkv = linear(WIDTH, 3 * WIDTH)
        self.project = linear(WIDTH, WIDTH)
        self.mlp_norm = norm(WIDTH)
        self.up = linear(WIDTH, 2 * WIDTH)
        self.down = linear(2 * WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden))
        mixed = causal_attention(qkv, (WIDTH // HEADS) ** -0.5, self.dropout)
        hidden = hidden + self.dropout(self.project(mixed))
        change = self.dropout(self.down(F.gelu(self.up(self.mlp_norm(hidden)))))
        return torch.add(hidden, change)


class GptModel(Chain):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block(nn.Dropout(dropout)) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def stages(self) -> list[Stage]:
        return [
            Stage("tokens", lambda inputs: self.tokens(inputs["input_ids"])),
            Stage("positions", self.add_positions),
            *(Stage(f"blocks.{index}") for index in range(LAYERS)),
            Stage("norm"),
            Stage("head"),
        ]

    def add_positions(self, hidden: Tensor) -> Tensor:
        positions = torch.arange(hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
        return torch.add(hidden, self.positions(positions))

    def score(self, output: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return F.cross_entropy(widen(output).flatten(0, 1), inputs["labels"].flatten())


class Gpt(Workload):
    layout = Layout(
        blocks=tuple(f"blocks.{index}" for index in range(LAYERS)),
        after_blocks="norm",
        embedding="tokens",
        head="head",
        maskable=("blocks.0.up.weight", "blocks.1.project.weight"),
    )

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(GptModel(spec.dropout))

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        tokens = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=generator)
        return {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
