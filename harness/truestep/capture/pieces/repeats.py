"""Sampling what a backward pass reads or computes again, beside what the forward pass had."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Hashable, Iterable, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.pieces.flow import WITHOUT_GRADIENTS, Flow
from truestep.capture.pieces.piece import Arithmetic, Place, Repeat
from truestep.capture.pieces.setting import arithmetic_of
from truestep.capture.tape.slots import storage_of

_SAMPLE = 512
_HAS_BOOKKEEPING = re.compile(r"attention|rnn|lstm|batch_norm|ctc_loss|embedding_bag")
"""Operators whose results after the first may be partly unfilled."""
_MOST_LEAVES, _MOST_ROWS = 1024, 8
_SAME_DIRECTION = 1 - 2.0**-13


@functools.lru_cache(maxsize=4096)
def _lattice(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The sizes and strides of a view that spreads a few elements over every dimension."""
    sizes, steps, left = list(shape), list(strides), float(_SAMPLE)
    for done, dim in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        sizes[dim] = min(shape[dim], max(2, round(left ** (1 / (len(shape) - done)))))
        steps[dim] *= (shape[dim] - 1) // max(1, sizes[dim] - 1)
        left /= sizes[dim]
    return sizes, steps


def _spread(tensor: Tensor) -> Tensor | None:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_dense or tensor.is_nested or tensor.is_meta or not torch._C._has_storage(tensor):
        return None
    if not (tensor.numel() and tensor.untyped_storage().nbytes()):
        return None  # sharding frees a weight's memory and keeps its shape
    return tensor.as_strided(*_lattice(tensor.shape, tensor.stride()))


@dataclass
class Stretch:
    """A stretch of the forward pass that is computed again, or whose saved tensors a hook takes."""

    way: str
    arithmetic: Arithmetic | None = None
    weights: int = 0
    samples: dict[Hashable, Sampled] = field(default_factory=dict)
    """Its draws and its functions' results, by name and number."""
    results: list[Sampled] = field(default_factory=list)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass(frozen=True)
class Sampled:
    values: Tensor
    layout: tuple[object, ...]
    shape: torch.Size
    order: int
    place: Place


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _saved_names(node: Any) -> list[str]:
    """The attributes that hold a node's saved tensors."""
    return ["saved_tensors"] if hasattr(node, "_forward_cls") else _saved_by(node.__class__)


@functools.lru_cache(maxsize=None)
def _saved_by(kind: Any) -> list[str]:
    return [name[len("_raw") :] for name in dir(kind) if name.startswith("_raw_saved_")]


class Repeats:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._orders = flow, itertools.count()
        self._found: list[tuple[str, Sampled, Tensor, Stretch]] = []
        self._compared = 0
        self._unfilled: set[int] = set()
        """The storages that may differ from run to run, and are no part of any gradient."""
        self._stand_ins: dict[int, Tensor] = {}
        """Leaves that stand in for a result which was computed without gradients."""

    def take(self) -> tuple[list[Repeat], int]:
        """What has differed since the last call, and how many tensors were compared."""
        found = [
            Repeat(
                way,
                first.values,
                again,
                first.order,
                first.place,
                stretch.arithmetic or arithmetic_of([again]),
                self._flow.names(stretch.weights),
            )
            for way, first, again, stretch in self._found
        ]
        compared, self._found, self._compared = self._compared, [], 0
        return found, compared

    def clear(self) -> None:
        self._unfilled, self._stand_ins = set(), {}

    def made(self, name: str, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Note which of a call's tensors cannot be compared."""
        self._unfilled.difference_update(map(storage_of, results))
        if "empty" in name:
            self._unfilled.update(map(storage_of, results))
        elif _HAS_BOOKKEEPING.search(name):
            statistics = (t for t in given[1:] if "norm" in name and not t.requires_grad)
            self._unfilled.update(map(storage_of, (*results[1:], *statistics)))

    def sample(self, tensor: Tensor, place: Place) -> Sampled | None:
        if (spread := _spread(tensor)) is None or storage_of(tensor) in self._unfilled:
            return None
        return Sampled(spread.clone(), _layout(tensor), tensor.shape, next(self._orders), place)

    def samples(self, tensors: Iterable[Tensor], place: Place) -> list[Sampled]:
        return [own for tensor in tensors if (own := self.sample(tensor, place))]

    def compare(self, way: str, first: Sampled, tensor: Tensor, stretch: Stretch) -> None:
        if (again := _spread(tensor)) is not None and tensor.shape == first.shape:
            self._compared += 1
            if not torch.equal(first.values, again.to(first.values)):
                self._found.append((way, first, again.clone(), stretch))

    @staticmethod
    def saves(node: Any) -> bool:
        return bool(_saved_names(node))

    def compare_saved(self, node: Any, samples: Sequence[Sampled]) -> None:
        """Compare what a node has saved with the samples of its call's tensors."""
        firsts = {own.layout: own for own in samples}
        for name in _saved_names(node):
            with contextlib.suppress(RuntimeError):  # which autograd will raise by itself
                saved = getattr(node, name)
                for tensor in saved if isinstance(saved, tuple) else [saved]:
                    is_dense = tensor is not None and _spread(tensor) is not None
                    if is_dense and (first := firsts.get(_layout(tensor))):
                        self.compare("saved", first, tensor, Stretch("saved"))

    def landmark(
        self, stretch: Stretch, is_again: bool, name: str, tensor: Tensor, at: Place
    ) -> None:
        """Sample a result inside a reentrant recompute, or compare it when it comes again."""
        stretch.counts[name] += 1
        key = name, stretch.counts[name]
        if is_again and key in stretch.samples:
            self.compare(stretch.way, stretch.samples[key], tensor, stretch)
        elif not is_again and (own := self.sample(tensor, at)):
            stretch.samples[key] = own

    def compare_results(self, stretch: Stretch, roots: Sequence[Tensor]) -> None:
        """Hold each root of a recompute's own backward pass to the result that it is nearest to."""
        for root in roots:
            alike = [own for own in stretch.results if own.shape == root.shape]
            if alike and (again := _spread(root)) is not None:
                first = min(alike, key=lambda own: float((own.values - again).abs().nansum()))
                self.compare(stretch.way, first, root, stretch)

    # A recompute that is written by hand takes a gradient for a stand-in, and hands it over.

    @property
    def has_stand_ins(self) -> bool:
        return bool(self._stand_ins)

    def note_leaf(self, leaf: Tensor) -> None:
        is_stand_in = self._flow.behind([leaf]) & WITHOUT_GRADIENTS and leaf.ndim
        if is_stand_in and len(self._stand_ins) < _MOST_LEAVES and _spread(leaf) is not None:
            self._stand_ins[leaf._cdata] = leaf

    def compare_handed(self, tensor: Tensor, gradient: Tensor, weights: int, at: Place) -> None:
        """If `gradient` was taken for a stand-in, hold `tensor` to that stand-in's values.

        Rows are matched by their gradients' direction, which survives a split, a copy or a scale.
        """
        for width in {leaf.shape[-1] for leaf in self._stand_ins.values()}:
            leaves = [
                leaf
                for leaf in self._stand_ins.values()
                if leaf.shape[-1] == width and leaf.grad is not None
            ]
            if not leaves or width < 4 or tensor.numel() % width:
                continue
            handed, values = (t.reshape(-1, width).float() for t in (gradient, tensor))
            rows = handed.norm(dim=1).topk(min(_MOST_ROWS, len(handed))).indices
            directions = nn.functional.normalize(handed[rows], eps=1e-30)
            nearest: dict[int, Tensor] = {}
            for leaf in leaves:
                taken, firsts = (t.reshape(-1, width).to(values) for t in (leaf.grad, leaf))  # type: ignore[union-attr]
                cosines = directions @ nn.functional.normalize(taken, eps=1e-30).T
                for place in (cosines > _SAME_DIRECTION).any(1).nonzero().flatten().tolist():
                    alike = firsts[cosines[place] > _SAME_DIRECTION]
                    alike = torch.cat([alike, nearest.get(place, alike[0])[None]])
                    nearest[place] = alike[(alike - values[rows[place]]).norm(dim=1).argmin()]
            if nearest:
                first, again = torch.stack(list(nearest.values())), values[rows[list(nearest)]]
                stretch = Stretch("handed", arithmetic_of([tensor, *leaves[:1]]), weights)
                for own in self.samples([first], at):
                    self.compare("handed", own, again, stretch)
