"""What a script feeds its models, and in which mode they run."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import numpy
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from truestep.capture import lines
from truestep.capture.meaning.order import Order
from truestep.capture.pieces.setting import random_state
from truestep.capture.script.models import Models
from truestep.capture.tape.slots import is_plain, storage_of
from truestep.protocol.observed import Forward

_IGNORED = -100
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")
_MOST_CALLS = 64
_MOST_ROWS = 4096
_DROPOUTS = (nn.modules.dropout._DropoutNd,)
_NORMS = (nn.modules.batchnorm._BatchNorm,)


class Forwards:
    """The forward passes since the last backward pass."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._wholes: dict[int, StorageWeakRef] = {}
        self._calls: list[Forward] = []
        self._evaluated: set[int] = set()
        self._set_aside: dict[object, tuple[tuple[Forward, ...], str, bool, bool]] = {}
        self.random_state = ""
        self.draws = self.routes = self.gathers = self.splits = self._is_taken_up = False
        self.epochs, self.order = 0, Order()
        self.narrowest = ""

    def note_autocast(self) -> None:
        if torch._C._is_any_autocast_enabled():
            self.narrowest = "bfloat16"  # the coarser of the two

    def note(self, module: nn.Module | None, args: Any, kwargs: Mapping[str, Any]) -> None:
        if module is not None and module.training and id(module) in self._evaluated:
            # What went before was an evaluation that did not switch gradients off.
            self._calls, self._evaluated = [], set()
        elif module is not None and not module.training:
            self._evaluated.add(id(module))
        self.random_state = self.random_state or random_state()
        named = dict(data_in({"": args, **kwargs}))
        inputs = [named[name] for name in _MAIN_INPUTS if name in named] or list(named.values())
        if not inputs or not inputs[0].ndim or len(self._calls) >= _MOST_CALLS:
            return
        first, labels = inputs[0], named.get("labels")
        is_whole = first.numel() * first.element_size() == first.untyped_storage().nbytes()
        digests = _row_digests(first, named.get("attention_mask"))
        forward = Forward(
            rows=len(first),
            digest=int(digests.sum()),
            row_digests=tuple(digests.tolist()) if len(first) <= _MOST_ROWS else (),
            identity=hash(tuple(int(_row_digests(tensor).sum()) for tensor in named.values())),
            line=lines.line(),
            is_kept_whole=is_whole and storage_of(first) in self._wholes,
            labels=None if labels is None else int((labels != _IGNORED).sum()),
            left_in_evaluation=self._left_in_evaluation(module) if module is not None else "",
        )
        self._wholes[storage_of(first)] = StorageWeakRef(first.untyped_storage())
        self._calls.append(forward)

    def take(self) -> tuple[tuple[Forward, ...], str, bool, bool]:
        draws = self.draws or not (self._is_taken_up or self.random_state in ("", random_state()))
        self._is_taken_up, self._evaluated = False, set()
        taken = tuple(self._calls), self.random_state, draws, self.routes
        self._calls, self.random_state, self.draws, self.routes = [], "", False, False
        return taken

    def clear(self) -> None:
        self._calls, self.random_state, self._wholes, self._set_aside = [], "", {}, {}
        self.draws = self.routes = self._is_taken_up = False

    @contextlib.contextmanager
    def set_aside(self, key: object) -> Iterator[None]:
        """Keep the calls in here for their own backward pass, which a pipeline runs later."""
        self.take()
        yield
        self._set_aside[key] = self.take()

    def take_up(self, key: object) -> None:
        if key in self._set_aside:
            calls, self.random_state, self.draws, self.routes = self._set_aside.pop(key)
            self._calls, self._is_taken_up = list(calls), True

    def _left_in_evaluation(self, module: nn.Module) -> str:
        """Name a weight of a trained module that has dropout or a norm and is in evaluation mode.

        A norm by itself is often frozen so, on purpose.
        """
        if module.training:
            return next(filter(None, map(self._left_in_evaluation, module.children())), "")
        trained = next((p for p in module.parameters() if p.requires_grad), None)
        inner = (m for m in module.modules() if m is not module and not m.training)
        matters = any(isinstance(m, _NORMS) or (isinstance(m, _DROPOUTS) and m.p) for m in inner)
        return (self._models.name_of(trained) or "") if matters and trained is not None else ""


def data_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors that are data. What a weight went into differs by rounding from run to run."""
    if isinstance(value, Tensor):
        has_data = torch._C._has_storage(value) and value.numel() and not value.is_meta
        if is_plain(value) and value.grad_fn is None and has_data:
            yield name, value
    elif isinstance(value, Mapping) and depth < 4:
        for key, item in value.items():
            yield from data_in(item, str(key), depth + 1)
    elif isinstance(value, (list, tuple)) and depth < 4:
        for place, item in enumerate(value[:_MOST_CALLS]):
            yield from data_in(item, f"{name}/{place}", depth + 1)


def _row_digests(tensor: Tensor, mask: Tensor | None = None) -> Any:
    own = tensor.detach().to("cpu", copy=True)  # numpy would fix the size of the original
    own = torch.view_as_real(own.resolve_conj()) if own.is_complex() else own
    own = own.float().contiguous().view(torch.int32) if own.is_floating_point() else own
    rows = own.reshape(len(own) if own.ndim else 1, -1).numpy()
    keeps = None
    if mask is not None and mask.shape == tensor.shape and rows.size == mask.numel():
        keeps = (mask != 0).cpu().reshape(rows.shape).numpy()
    places, found = _mixed(numpy.arange(1, rows.shape[1] + 1, dtype=numpy.uint64)), []
    for number, row in enumerate(rows[:, None] if keeps is not None else [rows]):
        kept = row if keeps is None else row[:, keeps[number]]
        sums = _mixed(kept.astype(numpy.uint64) + places[: kept.shape[1]]).sum(1)
        found.append(_mixed(sums))
    return numpy.concatenate(found)


def _mixed(words: Any) -> Any:
    words = words * numpy.uint64(0x9E3779B97F4A7C15)
    return (words ^ (words >> numpy.uint64(29))) * numpy.uint64(0xBF58476D1CE4E5B9)


class Evaluations:
    """Calls without gradients that draw dropout. One whose result goes into a loss is training."""

    def __init__(self) -> None:
        self.is_open = self.has_drawn = False
        self._suspects: list[str] = []
        self._results: dict[int, StorageWeakRef] = {}
        self._innocent: set[str] = set()
        self._apart: set[str] = set()
        self.noisy: list[str] = []

    @property
    def is_following(self) -> bool:
        return bool(self._results) or (self.is_open and self.has_drawn)

    def close(self, line: str) -> None:
        self._suspects += [line] * (self.has_drawn and line not in self._innocent)
        self.is_open = self.has_drawn = False

    def follow(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        inputs = list(filter(is_plain, inputs))
        if not (self.is_open and self.has_drawn):
            if self._results.keys().isdisjoint(map(storage_of, inputs)):
                return
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
                self._innocent.update(self._suspects)
                self._suspects, self._results = [], {}
                return
        older = set(map(storage_of, inputs))  # of which a result may be a view
        for tensor in filter(is_plain, outputs):
            if storage_of(tensor) not in older:
                self._results[storage_of(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def set_apart(self) -> None:
        """Stop following the results. Their lines are noisy unless they later feed a loss."""
        self._apart.update(self._suspects)
        self._suspects, self._results = [], {}

    def end_look(self) -> None:
        self.noisy = list(dict.fromkeys([*self.noisy, *sorted(self._apart - self._innocent)]))
        self._suspects, self._results, self._apart = [], {}, set()

    def settle(self, least: int = 1) -> None:
        """Count as noisy the lines that are still suspect, with `least` calls or more.

        This happens at a backward pass; or at the end, where only several calls in a row are sure.
        """
        self.noisy += [line for line in self._suspects if self._suspects.count(line) >= least]
        self.noisy = list(dict.fromkeys(self.noisy))
        self._suspects, self._results = [], {}
