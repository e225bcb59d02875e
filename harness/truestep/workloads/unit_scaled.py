"""The plain GPT with the scaling rules of unit scaling (Blake, Orr and Luschi, 2023).

The factors are those of the `unit-scaling` package 0.3.5. That package scales gradients in a
custom backward, which a stack that builds its own backward pass ignores; here `detach` does it.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads import gpt
from truestep.workloads.base import widen

RESIDUAL_RATIO = 0.5
_SKIP = (1 + RESIDUAL_RATIO**2) ** -0.5
_BRANCH = RESIDUAL_RATIO * _SKIP


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    value = tensor.detach()
    return value + (tensor - value) * factor


def scale_value(tensor: Tensor, factor: float) -> Tensor:
    value = tensor.detach()
    return value * factor + (tensor - value)


def _between(low: float, high: float, share: float) -> float:
    return math.pow(low, 1 - share) * math.pow(high, share)


def _per_row(parameter: Tensor, inputs: Tensor) -> Tensor:
    return scale_gradient(parameter, (inputs.numel() / inputs.shape[-1]) ** -0.5)


class Linear(nn.Linear):
    def unscaled(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, _per_row(self.weight, inputs), _per_row(self.bias, inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        factor = self.in_features**-0.5
        return scale_value(self.unscaled(scale_gradient(inputs, factor)), factor)


class Readout(Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        inputs = scale_gradient(inputs, self.out_features**-0.5)
        return scale_value(self.unscaled(inputs), 1 / self.in_features)


class LayerNorm(nn.LayerNorm):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = _per_row(self.weight, inputs), _per_row(self.bias, inputs)
        return F.layer_norm(inputs, self.normalized_shape, weight, bias, self.eps)


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        factor = (self.num_embeddings / ids.numel()) ** 0.5
        return F.embedding(ids, scale_gradient(self.weight, factor))


class Block(gpt.Block):
    def __init__(self, shape: gpt.Shape, dropout: float) -> None:
        super().__init__(shape, nn.Dropout(dropout), Linear, LayerNorm)
        self.kept_scale = math.sqrt(1 - dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        for branch in (self._attend, self._mix):
            change = self.dropout(branch(scale_gradient(hidden, _BRANCH)))
            change = change * (self.kept_scale if self.training else 1.0)
            hidden = scale_value(change, _BRANCH) + hidden * _SKIP
        return hidden

    def _attend(self, hidden: Tensor) -> Tensor:
        length, head_width = hidden.shape[1], self.shape.width // self.shape.heads
        spread = _between(math.sqrt(math.log(length) / length), 1.0, 1 / (1 + 4 * head_width))
        qkv = self.qkv(self.attention_norm(hidden))
        mixed = gpt.causal_attention(qkv, self.shape.heads, 1 / head_width, nn.Identity()) / spread
        projected: Tensor = self.project(mixed)
        return projected

    def _mix(self, hidden: Tensor) -> Tensor:
        gain = _between(2.0, math.sqrt(2 / (1 - 1 / math.pi)), 0.8)
        mixed: Tensor = self.down(F.gelu(self.up(self.mlp_norm(hidden))) * gain)
        return mixed


class UnitScaledGptModel(gpt.GptModel):
    def __init__(self, dropout: float, shape: gpt.Shape = gpt.TINY) -> None:
        nn.Module.__init__(self)
        self.tokens = Embedding(shape.vocabulary, shape.width)
        self.positions = Embedding(shape.length, shape.width)
        self.blocks = nn.ModuleList(Block(shape, dropout) for _ in range(shape.layers))
        self.norm = LayerNorm(shape.width)
        self.head = Readout(shape.width, shape.vocabulary)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter)

    def add_positions(self, hidden: Tensor) -> Tensor:
        return super().add_positions(hidden) * math.sqrt(0.5)

    def score(self, output: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        logits, labels = widen(output).flatten(0, 1), inputs["labels"]
        vocabulary = self.tokens.num_embeddings
        logits = scale_gradient(logits, vocabulary / math.sqrt(vocabulary - 1))
        total = F.cross_entropy(logits, labels.flatten(), reduction="sum")
        return scale_value(total, 1 / len(logits))


class UnitScaledGpt(gpt.Gpt):
    layout = dataclasses.replace(gpt.Gpt.layout, embedding=None, head=None)

    def module(self, spec: RunSpec) -> nn.Module:
        return UnitScaledGptModel(spec.dropout, self.shape)
