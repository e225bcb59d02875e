"""The model of scenario A3, on text from BERT's real tokenizer."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertTokenizerFast

from truestep.errors import Unsupported
from truestep.spec import RunSpec
from truestep.workloads.bert import Bert, bert_layout
from truestep.workloads.hugging_face import hub_answers

TOKENIZER = "google-bert/bert-base-uncased"
_SUBJECTS = ("The ferry", "A night nurse", "Our old kettle", "Every glacier", "My neighbour's dog")
_VERBS = ("outlasted", "quietly followed", "never noticed", "was blamed for", "resembles")
_OBJECTS = ("the harvest", "two unfinished bridges", "a borrowed violin", "last winter's fog")


@functools.lru_cache(maxsize=None)
def _tokenizer() -> Any:
    for local_files_only in (True, False):
        if not (local_files_only or hub_answers()):
            break
        try:
            tokenizer = BertTokenizerFast.from_pretrained(
                TOKENIZER, local_files_only=local_files_only
            )
        except Exception:  # its type depends on the versions of the hub and its HTTP client
            continue
        # transformers 5 answers missing files with a tokenizer of special tokens only.
        if len(tokenizer) > 30000:
            return tokenizer
    return None


def _sentence(generator: torch.Generator) -> str:
    parts = (_SUBJECTS, _VERBS, _OBJECTS)
    return " ".join(p[int(torch.randint(len(p), (), generator=generator))] for p in parts) + "."


class BertOnText(Bert):
    layout = bert_layout(3)
    vocabulary = 30400
    length = 24
    width = 16
    mask_token = 103

    def module(self, spec: RunSpec) -> nn.Module:
        return self.from_config(self.config(spec))

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        if _tokenizer() is None:
            raise Unsupported(
                f"the {TOKENIZER} tokenizer is not cached and Hugging Face cannot be reached"
            )
        first, second = ([_sentence(generator) for _ in range(count)] for _ in range(2))
        encoded = _tokenizer()(
            first,
            second,
            padding="max_length",
            truncation=True,
            max_length=self.length,
            return_tensors="pt",
        )
        return self.masked_rows(
            encoded["input_ids"],
            encoded["attention_mask"],
            encoded["token_type_ids"],
            torch.randint(2, (count,), generator=generator),
            generator,
        )
