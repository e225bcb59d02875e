"""The plain and the unit-scaled GPT on real text."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from truestep.spec import RunSpec
from truestep.trainer import Batch
from truestep.workloads.corpus import PASSAGE, ROW, Corpus
from truestep.workloads.gpt import TINY, Gpt
from truestep.workloads.unit_scaled import UnitScaledGpt


class GptOnText(Gpt):
    def __init__(self, folder: str | None = None, dtype: str = "uint16") -> None:
        corpus = Corpus.default() if folder is None else Corpus.read(Path(folder), dtype)
        self.digest = corpus.digest
        # Ids are numbered anew without gaps: rows for absent ones would only cost time.
        vocabulary = torch.tensor(corpus.vocabulary)
        self.shape = TINY._replace(vocabulary=len(vocabulary), length=ROW)
        self._train, self._validation = (
            torch.searchsorted(vocabulary, torch.tensor(ids)).view(-1, min(len(ids), PASSAGE))
            for ids in (corpus.train, corpus.validation)
        )

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        places = torch.randint(_places(self._train), (count,), generator=generator)
        return _rows_at(self._train, places)

    def validation_batch(self, spec: RunSpec) -> Batch:
        """Always the same rows, from all over the validation text, so that its curve is smooth."""
        count = spec.global_batch
        places = torch.arange(count) * _places(self._validation) // count
        return Batch(0, _rows_at(self._validation, places), spec)

    def loss_by_frequency(self, labels: Tensor) -> float:
        """The loss of a model that knows how often each token occurs, and nothing else."""
        counts = torch.bincount(self._train.flatten(), minlength=self.shape.vocabulary) + 1.0
        return -float((counts / counts.sum()).log()[labels].mean())


class UnitScaledGptOnText(GptOnText, UnitScaledGpt):
    """The data of the first, and the model of the second."""


def _places(passages: Tensor) -> int:
    """At how many places a row can start."""
    return len(passages) * (passages.shape[1] - ROW)


def _rows_at(passages: Tensor, places: Tensor) -> dict[str, Tensor]:
    each = passages.shape[1] - ROW
    tokens = passages.unfold(1, ROW + 1, 1)[places // each, places % each]
    return {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
