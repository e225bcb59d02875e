"""Low-rank adapters, which are found by their shapes."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.samples import local, places
from truestep.capture.saved.weights import Live, Remembered, Words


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
        for (root, words), weights in sorted(under.items(), key=lambda item: -len(item[0][1])):
            if (parts := _parts(weights)) and id(parts[1]) not in found:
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

    def at(self, words: Words) -> Adapter | None:
        """The adapter of the module that owns a matrix, or of the one that wraps that module."""
        return self._by_path.get(words) or self._by_path.get(words[:-1])

    def __iter__(self) -> Iterator[Adapter]:
        return iter(list(self._by_path.values()))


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
