"""Rows that a script adds to an embedding, and whether its data uses them while they are frozen."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture import lines
from truestep.capture.script.models import Models
from truestep.capture.tape.slots import is_plain
from truestep.protocol.setups import NewRows

_RUN = 4
"""A token that comes so often in a row only holds a place, as for an image."""


class Embeddings:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._built: Any = WeakIdKeyDictionary()
        """The rows that each embedding had when it was built or last loaded."""
        self._used: dict[NewRows, set[int]] = {}
        self._fillers: set[int] = set()

    def note_rows(self, embedding: nn.Embedding) -> None:
        self._built[embedding] = embedding.num_embeddings

    def note_child(self, parent: nn.Module, name: str, new: nn.Module | None) -> None:
        """A larger embedding that takes another's place has new rows too."""
        old = vars(parent).get("_modules", {}).get(name)
        is_pair = isinstance(old, nn.Embedding) and isinstance(new, nn.Embedding)
        if is_pair and old in self._built and old.embedding_dim == new.embedding_dim:  # type: ignore[union-attr]
            self._built[new] = self._built[old]

    def note_lookup(self, embedding: nn.Embedding, parent: nn.Module | None, ids: Any) -> None:
        end = embedding.num_embeddings
        if (first := self._built.get(embedding, end)) >= end or embedding.weight.requires_grad:
            return
        others = () if parent is None else parent.parameters()
        is_adapted = any(own.requires_grad and end in own.shape for own in others)
        if is_adapted or not (isinstance(ids, Tensor) and is_plain(ids) and ids.ndim > 1):
            return
        ids = ids.flatten(0, -2).cpu()
        if ids.shape[1] < _RUN:
            return
        # Padding is new more often than any other token, and need not train.
        runs = ids.unfold(1, _RUN, 1)
        self._fillers.update(runs[(runs == runs[..., :1]).all(-1)][:, 0].unique().tolist())
        is_inner = (ids != ids[:, :1]).cumsum(1).bool()
        is_inner &= (ids != ids[:, -1:]).flip(1).cumsum(1).flip(1).bool()
        used = set(torch.unique(ids[is_inner & (ids >= first)]).tolist()) - {embedding.padding_idx}
        rows = NewRows(self._models.name_of(embedding.weight) or "", first, end, lines.line())
        self._used.setdefault(rows, set()).update(used)

    def stuck(self) -> Iterator[NewRows]:
        return (rows for rows, used in self._used.items() if used - self._fillers)
