"""Models of the sizes that people benchmark. Every row is full, so every step costs the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, GPT2Config

from truestep.spec import RunSpec
from truestep.workloads.bert import Bert, bert_layout
from truestep.workloads.gpt2 import Gpt2, gpt2_layout


class BertBase(Bert):
    layout = bert_layout(12)
    vocabulary, length = 30522, 128
    attention = None

    def config(self, spec: RunSpec) -> Any:
        return BertConfig(
            hidden_dropout_prob=spec.dropout,
            attention_probs_dropout_prob=spec.dropout,
            layer_norm_eps=1e-6,
        )

    def module(self, spec: RunSpec) -> nn.Module:
        return self.from_config(self.config(spec))

    def padding(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.ones(count, self.length, dtype=torch.long)


class Gpt2Base(Gpt2):
    layout = gpt2_layout(12)
    vocabulary, length = 50257, 128
    attention = None

    def module(self, spec: RunSpec) -> nn.Module:
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), spec.dropout)
        return self.from_config(GPT2Config(use_cache=False, **rates))

    def padding(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.ones(count, self.length, dtype=torch.long)
