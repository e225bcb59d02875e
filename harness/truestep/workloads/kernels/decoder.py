"""A decoder with RMSNorm, rotary positions, a gated MLP and grouped-query fused attention."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import IGNORED_LABEL, Layout, Workload, spread_weights, widen

VOCABULARY, LENGTH, INNER = 301, 131, 259
HEADS, KEY_HEADS, HEAD_WIDTH = 4, 2, 8
WIDTH = HEADS * HEAD_WIDTH
_GROUPS_ITSELF = torch.__version__ >= "2.5"


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, hidden: Tensor) -> Tensor:
        wide = widen(hidden)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
        return normed.to(hidden.dtype) * self.weight


def _rotated(heads: Tensor) -> Tensor:
    wide, half = widen(heads), HEAD_WIDTH // 2
    places, pairs = (torch.arange(n, device=wide.device).to(wide.dtype) for n in (LENGTH, half))
    angles = places[:, None] * torch.exp(-(pairs + 1))
    first, second = wide[..., :half], wide[..., half:]
    turned = (
        first * angles.cos() - second * angles.sin(),
        second * angles.cos() + first * angles.sin(),
    )
    return torch.cat(turned, -1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.key_value = nn.Linear(WIDTH, 2 * KEY_HEADS * HEAD_WIDTH, bias=False)
        self.is_fused = True

    def forward(self, hidden: Tensor, allowed: Tensor | None) -> Tensor:
        """Without a mask of the pairs that are `allowed`, it is causal."""
        parts = (self.query(hidden), *self.key_value(hidden).chunk(2, -1))
        query, key, value = (
            p.reshape(len(p), LENGTH, -1, HEAD_WIDTH).transpose(1, 2) for p in parts
        )
        query, key = _rotated(query), _rotated(key)
        grouping = {"enable_gqa": True} if self.is_fused and _GROUPS_ITSELF else {}
        if not grouping:
            # Not repeat_interleave: in torch 2.0 its shape depends on values, and cannot compile.
            shape = (-1, -1, HEADS // KEY_HEADS, -1, -1)
            key, value = (t.unsqueeze(2).expand(shape).flatten(1, 2) for t in (key, value))
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(
                query, key, value, allowed, is_causal=allowed is None, **grouping
            )
        else:
            scores = query @ key.transpose(2, 3) * HEAD_WIDTH**-0.5
            hidden_pairs = ~(_causal(hidden.device) if allowed is None else allowed)
            mixed = scores.masked_fill(hidden_pairs, -torch.inf).softmax(-1) @ value
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


def _causal(device: torch.device) -> Tensor:
    places = torch.arange(LENGTH, device=device)
    return places[:, None] >= places


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm = RmsNorm(), Attention(), RmsNorm()
        self.gate, self.up = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, hidden: Tensor, allowed: Tensor | None) -> Tensor:
        attended: Tensor = self.attention(self.attention_norm(hidden), allowed)
        hidden = hidden + attended
        normed = self.mlp_norm(hidden)
        change: Tensor = self.down(F.silu(self.gate(normed)) * self.up(normed))
        return hidden + change


class DecoderModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), RmsNorm()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = nn.Parameter(torch.empty(WIDTH, VOCABULARY).t())  # not contiguous

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        # Kernels take one path for the causal flag and another for a mask, so each has a block.
        allowed = _causal(input_ids.device) & (attention_mask[:, None, None] != 0)
        hidden = self.blocks[1](self.blocks[0](self.embedding(input_ids), None), allowed)
        logits = widen(self.head(self.norm(hidden)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Decoder(Workload):
    layout = Layout(
        blocks=("blocks.0", "blocks.1"),
        after_blocks="norm",
        maskable=("blocks.0.up.weight", "blocks.1.down.weight"),
    )

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(DecoderModel())

    def plain_form(self, model: nn.Module) -> nn.Module:
        for module in model.modules():
            if isinstance(module, Attention):
                module.is_fused = False
        return model

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        tokens = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=generator)
        lengths = torch.randint(LENGTH * 2 // 3, LENGTH + 1, (count, 1), generator=generator)
        present = torch.arange(LENGTH) < lengths
        present[:, LENGTH // 2] = False  # a hole, since a causal model never sees trailing padding
        return {
            "input_ids": tokens[:, :-1].contiguous(),
            "attention_mask": present.long(),
            "labels": tokens[:, 1:].masked_fill(~present, IGNORED_LABEL),
        }
