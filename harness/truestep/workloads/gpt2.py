"""transformers' GPT-2, on rows of uneven length."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from truestep.spec import RunSpec
from truestep.workloads.base import IGNORED_LABEL, Layout, spread_weights
from truestep.workloads.hugging_face import HuggingFaceWorkload, token_loss


def gpt2_layout(layers: int) -> Layout:
    return Layout(
        blocks=tuple(f"transformer.h.{index}" for index in range(layers)),
        after_blocks="transformer.ln_f",
        embedding="transformer.wte",
        head="lm_head",
        maskable=("transformer.h.0.mlp.c_fc.weight", "transformer.h.1.attn.c_proj.weight"),
    )


class Gpt2(HuggingFaceWorkload):
    model_class = GPT2LMHeadModel
    layout = gpt2_layout(2)
    vocabulary = 96
    length = 12

    def module(self, spec: RunSpec) -> nn.Module:
        config = GPT2Config(
            vocab_size=self.vocabulary,
            n_positions=self.length,
            n_embd=32,
            n_layer=len(self.layout.blocks),
            n_head=2,
            n_inner=48,
            resid_pdrop=spec.dropout,
            embd_pdrop=spec.dropout,
            attn_pdrop=spec.dropout,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
        )
        return spread_weights(self.from_config(config))

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        present = self.padding(count, generator)
        tokens = torch.randint(1, self.vocabulary, (count, self.length + 1), generator=generator)
        return {
            "input_ids": tokens[:, :-1] * present,
            "attention_mask": present,
            "labels": tokens[:, 1:].masked_fill(present == 0, IGNORED_LABEL),
        }

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        output = forward(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        # transformers' own loss narrows float64 logits to float32.
        return token_loss(output.logits, inputs["labels"])
