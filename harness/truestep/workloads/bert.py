"""transformers' BERT for pre-training: masked-token plus next-sentence loss."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForPreTraining

from truestep.spec import RunSpec
from truestep.workloads.base import IGNORED_LABEL, Layout, spread_weights
from truestep.workloads.hugging_face import HuggingFaceWorkload, token_loss


def bert_layout(layers: int) -> Layout:
    return Layout(
        blocks=tuple(f"bert.encoder.layer.{index}" for index in range(layers)),
        after_blocks="bert.pooler",
        embedding="bert.embeddings.word_embeddings",
        head="cls.predictions.decoder",
        maskable=(
            "bert.encoder.layer.0.intermediate.dense.weight",
            "bert.encoder.layer.1.attention.self.value.weight",
        ),
    )


class Bert(HuggingFaceWorkload):
    model_class = BertForPreTraining
    layout = bert_layout(2)
    vocabulary = 96
    length = 12
    width = 32
    mask_token = 1

    def config(self, spec: RunSpec) -> Any:
        return BertConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            num_hidden_layers=len(self.layout.blocks),
            num_attention_heads=2,
            intermediate_size=48,
            max_position_embeddings=self.length,
            hidden_dropout_prob=spec.dropout,
            attention_probs_dropout_prob=spec.dropout,
            layer_norm_eps=1e-6,  # the usual 1e-12 is zero in fp16
        )

    def module(self, spec: RunSpec) -> nn.Module:
        return spread_weights(self.from_config(self.config(spec)))

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        present = self.padding(count, generator)
        tokens = torch.randint(2, self.vocabulary, present.shape, generator=generator) * present
        second_sentence = (torch.arange(self.length) >= present.sum(1, keepdim=True) // 2) * present
        follows = torch.randint(2, (count,), generator=generator)
        return self.masked_rows(tokens, present, second_sentence, follows, generator)

    def masked_rows(
        self,
        tokens: Tensor,
        present: Tensor,
        second_sentence: Tensor,
        follows: Tensor,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        hidden = (torch.rand(tokens.shape, generator=generator) < 0.3) & present.bool()
        hidden[:, 0], hidden[:, 1] = False, True
        return {
            "input_ids": tokens.masked_fill(hidden, self.mask_token),
            "attention_mask": present,
            "token_type_ids": second_sentence,
            "labels": tokens.masked_fill(~hidden, IGNORED_LABEL),
            "next_sentence_label": follows,
        }

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        output = forward(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            token_type_ids=inputs["token_type_ids"],
        )
        masked = token_loss(output.prediction_logits, inputs["labels"])
        return masked + token_loss(output.seq_relationship_logits, inputs["next_sentence_label"])
