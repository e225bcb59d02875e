"""Low-rank adapters, found by their shapes, and whether an export has merged them rightly."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.samples import local, places
from truestep.capture.saved.contents import Written
from truestep.capture.saved.matching import Pairing
from truestep.capture.saved.weights import Live, Remembered, Sampled, Words
from truestep.protocol.saved import Lack, Oddity

_SPACINGS = 2
"""The rounding of a merge, in the coarsest type's spacings."""


@dataclass(eq=False)
class Adapter:
    """A module that computes with W + s·BA. It is remembered after a merge has removed it."""

    words: Words
    shape: tuple[int, ...]
    base: Remembered
    factors: tuple[Remembered, ...]
    elements: int
    module: Any
    """A weak reference, as are those in `owners`."""
    owners: tuple[tuple[Any, str], ...]
    """The module and name of B, and those of A."""
    tied: tuple[Words, ...]
    """The other modules that compute with the same W."""
    products: list[Tensor] = field(default_factory=list)
    """Samples of BA, for each way in which it fits W."""
    scale: float | None = None
    epsilon: float = 0.0

    def measure(self) -> None:
        modules = [(ref(), short) for ref, short in self.owners]
        found = [None if own is None else own._parameters.get(short) for own, short in modules]
        if (module := self.module()) is None or any(own is None for own in found):
            return
        left, right = (local(own) for own in found)
        where = places(self.shape[0] * self.shape[1]).to(left.device)
        rows, columns = where // self.shape[1], where % self.shape[1]
        ways = ((self.shape, rows, columns), (self.shape[::-1], columns, rows))
        self.products = [
            (left[down].float() * right[:, across].T.float()).sum(1).cpu().double()
            for shape, down, across in ways
            if shape == (left.shape[0], right.shape[1])
        ]
        self.epsilon = torch.finfo(left.dtype).eps
        scale = vars(module).get("scaling")
        scale = next(iter(scale.values())) if type(scale) is dict and len(scale) == 1 else scale
        self.scale = float(scale) if type(scale) in (int, float) else None


@dataclass
class Merges:
    keys: set[str] = field(default_factory=set)
    """The keys of matrices that have an adapter in them, rightly or not."""
    held: list[Remembered] = field(default_factory=list)
    lacks: list[Lack] = field(default_factory=list)
    oddities: list[Oddity] = field(default_factory=list)


class Adapters:
    def __init__(self) -> None:
        self._by_path: dict[Words, Adapter] = {}
        self._by_module: dict[int, Adapter] = {}

    def find(self, live: Sequence[Live], roots: Mapping[str, nn.Module]) -> None:
        under: dict[tuple[str, Words], list[Live]] = collections.defaultdict(list)
        users: dict[int, list[Live]] = collections.defaultdict(list)
        for own in live:
            if not own.is_buffer:
                users[id(own.tensor)].append(own)
                for cut in range(len(own.words)):
                    under[own.root, own.words[:cut]].append(own)
        found: dict[int, Adapter] = {}
        for (root, words), own in sorted(under.items(), key=lambda item: -len(item[0][1])):
            if (parts := _parts(own)) and id(parts[1]) not in found:
                base, left, right = parts
                module = _module_at(roots[root], words)
                others = (o for o in users[id(base.tensor)] if o is not base and o.root == root)
                found[id(left)] = Adapter(
                    words,
                    tuple(base.tensor.shape),
                    base.known,
                    (left.known, right.known),
                    left.part.total + right.part.total,
                    weakref.ref(module),
                    tuple((weakref.ref(each.module), each.short) for each in (left, right)),
                    tuple(other.words[:-1] for other in others),
                )
        self._by_path.update((own.words, own) for own in found.values())
        alive = (own for own in self._by_path.values() if own.module() is not None)
        self._by_module = {id(own.module()): own for own in alive}

    def of(self, module: object) -> Adapter | None:
        own = self._by_module.get(id(module))
        return own if own and own.module() is module else None

    def read(self, pairings: Sequence[Pairing], steps: int, is_export: bool) -> Merges:
        """`is_export` says that a config beside the file describes a model without adapters."""
        merges = Merges()
        there = {id(live.known) for p in pairings for live in (*p.equal, p.named) if live}
        keys = {own.written.words[:-1]: own for own in pairings if own.written.tensor.ndim == 2}
        nested = {id(e.known): own for own in pairings for e in own.equal}
        for adapter in list(self._by_path.values()):
            if all(id(factor) in there for factor in adapter.factors):
                if is_export and (own := nested.get(id(adapter.base))):
                    way = "beside_factors" if _key_at(keys, adapter.words) else "unmerged"
                    merges.oddities.append(Oddity(way, (own.written.key,)))
            elif (own := _key_at(keys, adapter.words)) and not adapter.base.is_trained:
                self._read_one(adapter, own.written, keys, steps, merges)
        return merges

    def _read_one(
        self,
        adapter: Adapter,
        written: Written,
        keys: Mapping[Words, Pairing],
        steps: int,
        merges: Merges,
    ) -> None:
        saved, start = written.sampled, adapter.base.start
        if saved is None or start is None or written.tensor.shape != adapter.shape:
            return
        adapter.measure()
        if saved.owned is not None or start.owned is not None or not adapter.products:
            return
        change = saved.values.double() - start.values.double()
        coarsest = max(torch.finfo(own.values.dtype).eps for own in (saved, start))
        noise = _SPACINGS * (coarsest * _norm(saved.values) + adapter.epsilon * _norm(change))
        fits = [(own, _factor(change, own)) for own in adapter.products]
        product, factor = min(fits, key=lambda fit: _norm(change - fit[1] * fit[0]))
        right = product * (factor if adapter.scale is None else adapter.scale)
        if not change.any() and _norm(product * (adapter.scale or 1)) > noise:
            for own in adapter.factors:
                was_held = own.held_at is not None and own.held_at < steps
                merges.lacks.append(Lack(own.name, adapter.elements // 2, was_held))
            return
        merges.keys.add(written.key)
        merges.held += adapter.factors
        if _norm(change - right) <= noise:
            for words in self._surprised(adapter, written, keys, change, noise):
                merges.oddities.append(Oddity("tied_merge", (written.key,), other=_short(words)))
        elif adapter.scale and _norm(change - factor * product) <= noise:
            merges.oddities.append(Oddity("other_scale", (written.key,), factor / adapter.scale))
        else:  # some other form of adapter, unless the rest is that of a tied module
            for words in adapter.tied:
                if self._is_own(words, change - right, noise, default=False):
                    oddity = Oddity("tied_merge", (written.key,), other=_short(words))
                    merges.oddities.append(oddity)

    def _surprised(
        self,
        adapter: Adapter,
        written: Written,
        keys: Mapping[Words, Pairing],
        change: Tensor,
        noise: float,
    ) -> Iterator[Words]:
        """The tied modules that get this matrix too, though they were trained with another."""
        for words in adapter.tied:
            other = self._above(words)
            own = _key_at(keys, other.words if other else words)
            is_same = own is None or _equal(own.written.sampled, written.sampled)
            if is_same and not self._is_own(words, change, noise, default=_norm(change) <= noise):
                yield words

    def _above(self, words: Words) -> Adapter | None:
        return self._by_path.get(words) or self._by_path.get(words[:-1])

    def _is_own(self, words: Words, change: Tensor, noise: float, default: bool) -> bool:
        """Whether a change is that of this module's adapter; `default` if it has none."""
        if (adapter := self._above(words)) is None:
            return default
        adapter.measure()
        scaled = (own * (adapter.scale or _factor(change, own)) for own in adapter.products)
        return any(_norm(change - own) <= noise for own in scaled)


def _parts(weights: Sequence[Live]) -> tuple[Live, Live, Live] | None:
    """W, B and A, if these are a module's weights and it is an adapter."""
    trained = [own for own in weights if own.is_trained]
    if len(trained) != 2 or not all(own.tensor.ndim == 2 and own.part.is_whole for own in trained):
        return None
    for left, right in (trained[::-1], trained):
        (rows, rank), (inner, columns) = left.tensor.shape, right.tensor.shape
        shapes = (rows, columns), (columns, rows)
        bases = [own for own in weights if not own.is_trained and own.tensor.shape in shapes]
        if rank == inner < min(rows, columns) and len(bases) == 1:
            return bases[0], left, right
    return None


def _module_at(module: Any, words: Words) -> nn.Module:
    """The words leave out wrappers, which have one child."""
    for word in words:
        while word not in module._modules:
            inner = (own for name, own in module._modules.items() if name.endswith("module"))
            if (child := next(inner, module._modules.get("_orig_mod"))) is None:
                return module  # type: ignore[no-any-return]
            module = child
        module = module._modules[word]
    return module  # type: ignore[no-any-return]


def _key_at(keys: Mapping[Words, Pairing], words: Words) -> Pairing | None:
    """The matrix of the module at this path, in a file whose keys may start further down."""
    endings = (words[cut:] for cut in range(len(words) or 1))
    return next((keys[own] for own in endings if own in keys), None)


def _equal(one: Sampled | None, other: Sampled | None) -> bool:
    return one is not None and one.equals(other)


def _short(words: Words) -> str:
    return ".".join(words)


def _norm(values: Tensor) -> float:
    return float(values.double().norm())


def _factor(change: Tensor, product: Tensor) -> float:
    return float(change @ product) / (float(product @ product) or 1.0)
