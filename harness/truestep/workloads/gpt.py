"""A GPT in plain torch, so that a target needs no other library."""

from __future__ import annotations

from typing import Mapping, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Chain, Layout, Stage, Workload, spread_weights, widen


class Shape(NamedTuple):
    vocabulary: int = 96
    length: int = 12
    width: int = 32
    heads: int = 2
    layers: int = 2


TINY = Shape()


def causal_attention(qkv: Tensor, heads: int, scale: float, dropout: nn.Module) -> Tensor:
    rows, length, _ = qkv.shape
    parts = qkv.reshape(rows, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    query, key, value = parts[0], parts[1], parts[2]  # not every stack can unbind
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
        shape: Shape,
        dropout: nn.Module,
        linear: type[nn.Linear] = nn.Linear,
        norm: type[nn.LayerNorm] = nn.LayerNorm,
    ) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.attention_norm = norm(width)
        self.qkv = linear(width, 3 * width)
        self.project = linear(width, width)
        self.mlp_norm = norm(width)
        self.up = linear(width, 2 * width)
        self.down = linear(2 * width, width)
        self.dropout = dropout

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden))
        heads = self.shape.heads
        mixed = causal_attention(qkv, heads, (self.shape.width // heads) ** -0.5, self.dropout)
        hidden = hidden + self.dropout(self.project(mixed))
        change = self.dropout(self.down(F.gelu(self.up(self.mlp_norm(hidden)))))
        return torch.add(hidden, change)


class GptModel(Chain):
    def __init__(self, dropout: float, shape: Shape = TINY) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.length, shape.width)
        self.blocks = nn.ModuleList(Block(shape, nn.Dropout(dropout)) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def stages(self) -> list[Stage]:
        return [
            Stage("tokens", lambda inputs: self.tokens(inputs["input_ids"])),
            Stage("positions", self.add_positions),
            *(Stage(f"blocks.{index}") for index in range(len(self.blocks))),
            Stage("norm"),
            Stage("head"),
        ]

    def add_positions(self, hidden: Tensor) -> Tensor:
        positions = torch.arange(hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
        return torch.add(hidden, self.positions(positions))

    def score(self, output: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return F.cross_entropy(widen(output).flatten(0, 1), inputs["labels"].flatten())


def gpt_layout(shape: Shape) -> Layout:
    return Layout(
        blocks=tuple(f"blocks.{index}" for index in range(shape.layers)),
        after_blocks="norm",
        embedding="tokens",
        head="head",
        maskable=("blocks.0.up.weight", "blocks.1.project.weight"),
        pairs=tuple((f"blocks.{n}.up", f"blocks.{n}.down") for n in range(shape.layers)),
    )


class Gpt(Workload):
    shape = TINY
    layout = gpt_layout(shape)

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(GptModel(spec.dropout, self.shape))

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        size = (count, self.shape.length + 1)
        tokens = torch.randint(self.shape.vocabulary, size, generator=generator)
        return {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}


class GptMini(Gpt):
    shape = Shape(vocabulary=512, length=128, width=128, heads=4, layers=4)
    layout = gpt_layout(shape)


class GptRagged(Gpt):
    lengths = (7, 12, 5)

    def shapes(self) -> int:
        return len(self.lengths)

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows, length = super().rows(count, index, generator), self.lengths[index % self.shapes()]
        return {name: tensor[:, :length].contiguous() for name, tensor in rows.items()}


class ScoredByHand(GptModel):
    def score(self, output: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        chances = F.log_softmax(widen(output), -1)
        labels = F.one_hot(inputs["labels"], chances.shape[-1])
        return -(chances * labels).sum() / inputs["labels"].numel()


class GptScoredByHand(Gpt):
    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(ScoredByHand(spec.dropout))
