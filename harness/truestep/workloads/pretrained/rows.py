"""Random rows of the kind that a task takes, and their loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.workloads.base import IGNORED_LABEL, widen
from truestep.workloads.hugging_face import token_loss
from truestep.workloads.pretrained.media import Media, arguments_of
from truestep.workloads.pretrained.tasks import setting

_FIRST_PLAIN_TOKEN = 3
_SPOKEN = 4
"""Tokens in a transcript for CTC, which needs up to two frames for each."""


@dataclass(frozen=True)
class ModelRows:
    config: Any
    model_class: Any
    task: str
    length: int
    media: Media | None

    def draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        def integers(low: int, high: int, *shape: int) -> Tensor:
            return torch.randint(low, high, (count, *shape), generator=generator)

        def padding(length: int) -> Tensor:
            return (torch.arange(length) < integers(length // 3, length + 1, 1)).long()

        config, media = self.config, self.media
        rows = media.rows(count, generator) if media else {}
        if media and self.task in ("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"):
            return {**rows, "labels": integers(0, config.num_labels)}
        vocabulary, pad = self._vocabulary, setting(config, "pad_token_id") or 0
        if self.task == "CTC":
            labels = (pad + integers(1, vocabulary, _SPOKEN)) % vocabulary  # `pad` is the blank
            return {**rows, "labels": labels.masked_fill(padding(_SPOKEN) == 0, IGNORED_LABEL)}
        present = padding(self.length)
        tokens = self._plain(integers(_FIRST_PLAIN_TOKEN, vocabulary, self.length + 1))
        labels = tokens[:, 1:]
        if not media or media.token is not None:
            ids = tokens[:, :-1].masked_fill(present == 0, pad)
            rows.update(input_ids=ids, attention_mask=present)
        if self.task in ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION"):
            if config.is_encoder_decoder:  # which classifies from the end of the text
                end = config.eos_token_id
                ids = ids.masked_fill((ids == end) & (present == 1), end + 1)
                rows["input_ids"] = ids.scatter(1, present.sum(1, keepdim=True) - 1, end)
            return {**rows, "labels": integers(0, config.num_labels)}
        if self.task == "TOKEN_CLASSIFICATION":
            labels = integers(0, config.num_labels, self.length)
        elif "SEQ" in self.task and "decoder_input_ids" in arguments_of(self.model_class):
            answer = integers(_FIRST_PLAIN_TOKEN, vocabulary, self.length + 1)
            rows["decoder_input_ids"], labels = answer[:, :-1].contiguous(), answer[:, 1:]
        rows["labels"] = labels.masked_fill(present == 0, IGNORED_LABEL)
        if media and media.token is not None:
            ahead = {"input_ids": media.token, "attention_mask": 1}
            ahead.update({} if "decoder_input_ids" in rows else {"labels": IGNORED_LABEL})
            for name, value in ahead.items():
                rows[name] = F.pad(rows[name], (media.tokens, 0), value=value)
        return rows

    @property
    def _vocabulary(self) -> int:
        own = getattr(self.config, "vocab_size", None)
        return int(
            own
            or setting(self.config.get_text_config(decoder=True), "vocab_size", "num_hash_buckets")
        )

    def _plain(self, tokens: Tensor) -> Tensor:
        """Without those that stand for an image or a sound."""
        for name in ("image_token_id", "video_token_id", "audio_token_id", "audio_token_index"):
            if (token := setting(self.config, name)) is not None:
                tokens = tokens.masked_fill(tokens == token, _FIRST_PLAIN_TOKEN)
        return tokens

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        # transformers' own loss narrows float64 logits to float32.
        output = forward(**{name: t for name, t in inputs.items() if name != "labels"})
        logits, labels = output.get("logits", output[0]), inputs["labels"]
        if self.task != "CTC":
            # Some predict for every position that they could be given.
            return token_loss(logits[:, : labels.shape[1]] if labels.ndim > 1 else logits, labels)
        lengths = (labels != IGNORED_LABEL).sum(1)
        frames = torch.full_like(lengths, logits.shape[1])
        scores = widen(logits).log_softmax(-1).transpose(0, 1)
        blank = setting(self.config, "pad_token_id") or 0
        total = F.ctc_loss(scores, labels.clamp(min=0), frames, lengths, blank, reduction="sum")
        return total / lengths.sum()
