"""What the workloads built on transformers share."""

from __future__ import annotations

import os
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from truestep.workloads.base import Workload, widen

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class HuggingFaceWorkload(Workload):
    model_class: Any
    length: int
    attention: str | None = "eager"
    """None leaves the choice to transformers."""

    def from_config(self, config: Any) -> nn.Module:
        if self.attention:
            config._attn_implementation = self.attention
        model: nn.Module = self.model_class(config)
        return model

    def padding(self, count: int, generator: torch.Generator) -> Tensor:
        """Rows of uneven length: 1 for a token, 0 for padding."""
        lengths = torch.randint(self.length // 3, self.length + 1, (count, 1), generator=generator)
        return (torch.arange(self.length) < lengths).long()

    def open_export(self, folder: Path) -> tuple[nn.Module, list[str]]:
        model, report = self.model_class.from_pretrained(folder, output_loading_info=True)
        return model, sorted([*report["missing_keys"], *report["unexpected_keys"]])


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(widen(logits).reshape(-1, logits.shape[-1]), labels.reshape(-1))


def hub_answers() -> bool:
    """The hub's client retries for minutes before it gives up, so ask once first."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return False
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    request = urllib.request.Request(
        f"{endpoint}/google-bert/bert-base-uncased/resolve/main/config.json", method="HEAD"
    )
    try:
        urllib.request.urlopen(request, timeout=10).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True
