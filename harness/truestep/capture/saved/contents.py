"""The tensors in an object that a script saves, found without running any of its code."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any, Iterator

import numpy
import torch
from torch import Tensor, nn

from truestep.capture.meshes import part_of
from truestep.capture.saved.weights import Glimpse, Words, is_wide, words_of
from truestep.errors import Unsupported

_DEEPEST, _MOST_ITEMS = 6, 200_000
_OF_WEIGHTS = re.compile(r"(model|state_dict|weights|adapter|lora)$", re.IGNORECASE)


@dataclass(eq=False)
class Written:
    key: str
    tensor: Tensor

    @functools.cached_property
    def words(self) -> Words:
        return words_of(self.key)

    @functools.cached_property
    def sampled(self) -> Glimpse | None:
        """None for what cannot be held against a weight, such as a quantised tensor."""
        if not (is_wide(self.tensor) and self.tensor.numel()):
            return None
        try:
            return Glimpse.of(self.tensor, part_of(self.tensor))
        except Unsupported:
            return None


@dataclass
class Contents:
    mappings: dict[str, list[Written]] = field(default_factory=dict)
    """By its place in the object, each mapping of names to tensors and each module's state."""
    loose: list[Written] = field(default_factory=list)
    """The tensors without names, as in a list."""
    packed: set[str] = field(default_factory=set)
    """The mappings that have some weights in another form than tensors."""
    has_optimizer: bool = False
    has_shapes: bool = False
    _left: int = _MOST_ITEMS

    @classmethod
    def of(cls, saved: object) -> Contents:
        contents = cls()
        contents._read("", saved, 0)
        return contents

    def tensors(self) -> Iterator[Written]:
        yield from self.loose
        for own in self.mappings.values():
            yield from own

    def _read(self, place: str, value: Any, depth: int) -> None:
        kind = type(value)
        self._left -= 1
        if issubclass(kind, Tensor):
            self.loose.append(Written(place, value))
        elif issubclass(kind, nn.Module):
            self.mappings[place] = list(_state_of(value, "", ()))
        elif depth > _DEEPEST or self._left < 0:
            return
        elif issubclass(kind, dict):
            self._read_mapping(place, list(dict.items(value)), depth)
        elif kind in (list, tuple) and value and type(value[0]) not in (int, float, str):
            for number, inner in enumerate(value[: self._left]):
                self._read(f"{place}[{number}]", inner, depth + 1)

    def _read_mapping(self, place: str, items: list[tuple[Any, Any]], depth: int) -> None:
        if any(type(key) is str and key == "param_groups" for key, _ in items):
            self.has_optimizer = True
            return
        if not items and (not depth or (depth == 1 and _OF_WEIGHTS.search(place))):
            self.mappings[place] = []
        self.has_shapes |= bool(items) and all(type(own) is torch.Size for _, own in items)
        for key, inner in items:
            if type(key) is str and issubclass(type(inner), Tensor):
                self.mappings.setdefault(place, []).append(Written(key, inner))
            elif type(key) is str and "." in key and type(inner) in (tuple, numpy.ndarray):
                self.packed.add(place)
            elif type(key) in (str, int):
                self._read(f"{place}.{key}".lstrip("."), inner, depth + 1)


def _state_of(module: nn.Module, prefix: str, above: tuple[int, ...]) -> Iterator[Written]:
    own = vars(module)
    for name in ("_parameters", "_buffers"):
        tensors = own[name].items() if isinstance(own.get(name), dict) else ()
        yield from (Written(prefix + key, each) for key, each in tensors if each is not None)
    for key, child in own["_modules"].items() if isinstance(own.get("_modules"), dict) else ():
        if child is not None and id(child) not in above:
            yield from _state_of(child, f"{prefix}{key}.", (*above, id(module)))
