"""Holding what a script writes against the weights that it has trained."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import time
from typing import Iterator, Mapping, Sequence

import torch
from torch import nn

from truestep.capture import lines
from truestep.capture.saved.adapters import Adapters
from truestep.capture.saved.contents import Contents, Written
from truestep.capture.saved.matching import Matcher, Pairing
from truestep.capture.saved.merges import Merges
from truestep.capture.saved.sections import SectionReading
from truestep.capture.saved.snapshots import Snapshots
from truestep.capture.saved.weights import Inventory
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models
from truestep.protocol.saved import GOOD, SHARD, SavedFile, SavedSection, Unlike

_CONFIG_BYTES = 1 << 20
_CONFIG_SECONDS = 600
"""A config that is older than this is none that the job has just written."""


class SavedFiles:
    def __init__(self, journal: Journal, models: Models) -> None:
        self._journal, self._models = journal, models
        self._inventory, self._past, self.adapters = Inventory(models), Snapshots(), Adapters()
        self._lock = threading.RLock()
        self._trainer: int | None = None
        self._sizes: set[int] = set()
        self._began = time.time()
        self._evaluated_at = self._asked_at = -1

    def note_start(self) -> None:
        """Called as training begins, and again when an optimizer gets other weights."""
        with self._lock:
            self._trainer, live = threading.get_ident(), self._inventory.take()
            for own in live:
                own.known.start = own.known.start or own.now
            self._sizes.update(own.part.total for own in live)
            self.adapters.find(live, self._models.roots())

    def note_evaluation(self) -> None:
        """The script calls a trained model without gradients."""
        self._evaluated_at = steps = self._journal.steps
        if steps in self._past.evaluated:
            self._past.evaluated[steps] = True

    def note_copy(self, module: nn.Module | None) -> None:
        """The script asks a module for its state, or with None makes a deep copy of a weight."""
        steps = self._journal.steps
        self._asked_at = self._asked_at if module is None else steps
        is_new = steps not in self._past.evaluated
        is_late = module is not None and not self._inventory.knows(module)
        if (
            steps
            and (is_new or is_late)
            and self._past.is_due
            and not torch._C._get_tracing_state()
        ):
            with self._journal.aside("saved"), self._alone():
                began, live = time.monotonic(), self._inventory.take()
                if is_new:
                    self._past.take(steps, live, self._evaluated_at == steps)
                if is_late and module is not None:
                    own = list(self._inventory.under("", module))
                    if own and not any(each.is_trained or each.known.start for each in own):
                        self._past.take_untrained(own)
                self._past.charge(began)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The training thread may build or free a module while another thread looks at them."""
        races = () if threading.get_ident() == self._trainer else (RuntimeError,)
        with self._lock, contextlib.suppress(*races):
            yield

    def note_file(self, saved: object, path: str) -> None:
        """Call this before `saved` is written."""
        contents, steps = Contents.of(saved), self._journal.steps
        sizes = {own.tensor.numel() for own in contents.tensors()}
        is_empty = not all(contents.mappings.values()) and not self._journal.rank
        is_a_shard = bool(SHARD.search(os.path.basename(path)))
        with self._alone():
            sections = []
            if is_empty or is_a_shard or 0 in sizes or sizes & self._sizes:
                sections = list(self._sections(contents, path))
            if sections or contents.has_optimizer or contents.has_shapes:
                record = SavedFile(
                    steps,
                    path,
                    lines.line(),
                    lines.site(),
                    tuple(sections),
                    is_async=threading.get_ident() != self._trainer,
                    has_optimizer=contents.has_optimizer,
                    has_shapes=contents.has_shapes,
                    follows_state_dict=self._asked_at == steps,
                )
                self._journal.write_save(record)

    def _sections(self, contents: Contents, path: str) -> Iterator[SavedSection]:
        present = self._inventory.take()
        matcher = Matcher([*present, *self._past.gone(self._journal.steps, present)])
        for name, tensors in contents.mappings.items():
            if tensors:
                section = self._section(name, tensors, matcher, path)
                yield dataclasses.replace(section, lacks=()) if name in contents.packed else section
            elif not self._journal.rank:  # the others are given none when a model is gathered
                yield SavedSection(name, "nothing")
        loose = [
            live
            for own in contents.loose
            if own.tensor.numel() in self._sizes and own.sampled
            for live in matcher.alike(own.sampled, own.tensor.numel())
            if live.is_trained
        ]
        for live in matcher.live if contents.has_shapes else loose:
            live.known.note_held(self._journal.steps)
        if loose:
            yield SavedSection("", "trained", len(loose), tuple(own.known.name for own in loose))

    def _section(
        self, name: str, tensors: Sequence[Written], matcher: Matcher, path: str
    ) -> SavedSection:
        pairings, steps = matcher.pair(tensors), self._journal.steps
        config = {} if name else self._config_beside(path)
        has_adapters = any(word in json.dumps(config).lower() for word in ("lora", "adapter"))
        drops_tied = config.get("tie_word_embeddings", not SHARD.search(path))
        merges = Merges(self.adapters, pairings, bool(drops_tied))
        merges.read(steps, is_export="architectures" in config and not has_adapters)
        reading = SectionReading(pairings, matcher, self._past, merges.keys)
        own = reading.section(name, steps)
        if own.holds in GOOD:
            for known in (*(live.known for live in reading.held.values()), *merges.held):
                known.note_held(steps)
        merged = {known.name for known in merges.held}
        lacks = {lack.name: lack for lack in (*own.lacks, *merges.lacks) if lack.name not in merged}
        return dataclasses.replace(
            own,
            held=(*own.held, *sorted(merged)),
            lacks=tuple(lacks.values()),
            is_a_part=own.is_a_part and not merges.lacks,
            oddities=(*own.oddities, *merges.oddities, *_tied_by(config, pairings)),
        )

    def _config_beside(self, path: str) -> Mapping[str, object]:
        """The `config.json` that says how a file of weights will be loaded."""
        file = os.path.join(os.path.dirname(path), "config.json")
        if os.path.basename(path).startswith(("model", "pytorch_model")):
            with contextlib.suppress(OSError, ValueError):
                about = os.stat(file)
                is_new = about.st_mtime >= max(self._began - 1, time.time() - _CONFIG_SECONDS)
                if is_new and 0 < about.st_size < _CONFIG_BYTES:
                    with open(file, encoding="utf-8") as text:
                        config = json.load(text)
                    return config if isinstance(config, dict) else {}
        return {}


def _tied_by(config: Mapping[str, object], pairings: Sequence[Pairing]) -> Iterator[Unlike]:
    """The config ties the head to the embedding, and the file has two different matrices."""
    if config.get("tie_word_embeddings") is not True:
        return
    wide = [p for p in pairings if p.written.tensor.shape[:1] == (config.get("vocab_size"),)]
    wide = [p for p in wide if p.written.tensor.ndim == 2 and p.written.sampled]
    tables = [p for p in wide if any(isinstance(e.module, nn.Embedding) for e in p.equal)]
    heads = [p for p in wide if p not in tables and not any(map(str.isdigit, p.written.words))]
    if tables and len(heads) == 1 and (head := heads[0].written).sampled:
        alike = [p.written for p in tables if p.written.tensor.shape == head.tensor.shape]
        if alike and not any(head.sampled.equals(own.sampled) for own in alike):
            yield Unlike("tied_by_config", (head.key,), other=alike[0].key)
