"""Keeping the distinct calls of each operator, and choosing a few that differ in the most ways."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, FrozenSet, Hashable, Iterator

import torch
from torch import Tensor

from truestep.capture.tape.arguments import by_name, draws, encode_argument, is_inexact, tensors_in
from truestep.workloads.kernels.examples import Example, Operand
from truestep.workloads.kernels.sizes import has_structure

Traits = FrozenSet[Hashable]
_MOST_ELEMENTS, _MOST_TENSORS = 20_000, 8
_TAME = 1e4
_NOT_TRIED = re.compile(
    r"aten\.(\w*empty\w*|lift\w*|set_|_?resize\w*|\w*_check_errors|_assert\w+|_has_\w+|is_same_size"
    r"|(t|transpose|squeeze|unsqueeze|detach|as_strided)_|\w*for_cpu\w*|\w*mkldnn\w*|_?to_dense|_sparse_\w+"
    r"|_(neg|conj)(_view)?|_efficientzerotensor|_fused_sdp_choice|native_dropout|_euclidean_dist)\."
)
"""These have no defined values, only change a tensor's shape in place, or are the CPU's own.

The last is a formula of other operators, which cancels by design.
"""


class Pool:
    """The calls of one overload. For each set of traits it keeps the largest, or else all."""

    def __init__(self) -> None:
        self.examples: dict[Hashable, tuple[Traits, int, Example]] = {}

    def all(self) -> list[Example]:
        return [example for _, _, example in self.examples.values()]

    def few(self, most: int) -> list[Example]:
        """Each has the most traits that those before it lack."""
        chosen: list[Example] = []
        seen: set[Hashable] = set()
        while len(chosen) < most:
            traits, _, example = max(self.examples.values(), key=lambda e: (len(e[0] - seen), e[1]))
            if chosen and traits <= seen:
                break
            chosen.append(example)
            seen |= traits
        return chosen

    def richest(self) -> list[Example]:
        """The examples in order of how well other sizes and layouts can be made from them."""

        def worth(example: Example) -> tuple[object, ...]:
            sources = [operand.source for operand in example.operands]
            sizes = sources[0].shape if sources else ()
            arguments = [*example.args, *example.kwargs.values()]
            return (
                all(map(_is_tame, sources)) and all(source.numel() for source in sources),
                sum(source.dtype == torch.float32 for source in sources[:1]),
                {"torch": "float64"} not in arguments,
                "conv" in example.name and len(sizes) == 4 and arguments[-1] == 1,  # one group
                has_structure(example) and len(sizes) > 2,  # only the number of matrices can grow
                min(2, sum(size > 1 for size in sizes)),
                min(3, sum(source.numel() > 1 for source in sources)),
                1 not in sizes,
                -len(sizes),
                len(set(sizes)),
                sources[0].numel() if sources else len(str(arguments)),
            )

        return sorted(self.all(), key=worth, reverse=True)


class Pools:
    def __init__(self, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self.by_operator: dict[str, Pool] = {}

    def notice(self, operator: Any, args: Any, kwargs: Any) -> None:
        name = str(operator)
        tensors = list({id(t): t for t in tensors_in([args, list(kwargs.values())])}.values())
        size = sum(tensor.numel() for tensor in tensors)
        if not name.startswith("aten.") or _NOT_TRIED.match(name) or draws(operator, args, kwargs):
            return
        if (
            size > _MOST_ELEMENTS
            or len(tensors) > _MOST_TENSORS
            or not all(map(_is_plain, tensors))
        ):
            return
        named = by_name(operator, args, kwargs)
        if named.get("dtype") == torch.uint8 or named.get("layout") not in (None, torch.strided):
            return  # a negative number has no defined value in that type
        if any(map(named.get, ("sparse", "sparse_grad", "non_blocking"))):
            return
        if "unique" in name and named.get("sorted") is False:  # any order is then right
            return
        traits = frozenset(_traits(named, tensors))
        key: Hashable = (
            (traits, repr([_outline(own) for own in named.values()])) if self._keeps_all else traits
        )
        pool = self.by_operator.get(name) or Pool()
        if key in pool.examples and pool.examples[key][1] >= size:
            return
        if not all(map(_is_tame, tensors)):
            traits, key = frozenset(), (key, "wild")
        elif tensors and _is_dull(tensors[0]):
            size //= 2  # so that one of the same size with more to show takes its place
        with contextlib.suppress(TypeError):  # an argument that cannot be stored
            pool.examples[key] = traits, size, _example(name, args, kwargs, tensors)
            self.by_operator[name] = pool


def _example(name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Example:
    places = {id(tensor): place for place, tensor in enumerate(tensors)}

    def encode(value: Any) -> Any:
        return encode_argument(value, lambda tensor: places[id(tensor)])

    sources = (t.detach().resolve_conj().resolve_neg().contiguous().clone() for t in tensors)
    operands = tuple(Operand(source, tuple(source.shape)) for source in sources)
    named = {key: encode(value) for key, value in kwargs.items() if key != "pin_memory"}
    return Example(name, encode(args), named, operands)


def _is_plain(tensor: Tensor) -> bool:
    is_rare = tensor.dtype in (torch.complex32, torch.complex128)
    return tensor.layout == torch.strided and not (is_rare or tensor.is_nested or tensor.is_meta)


def _is_tame(tensor: Tensor) -> bool:
    return not (is_inexact(tensor) and tensor.numel()) or float(tensor.abs().max()) < _TAME


def _is_dull(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool((tensor == tensor.round()).all())


def _outline(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_outline(item) for item in value]
    return (value.dtype, value.shape) if isinstance(value, Tensor) else value


def _traits(named: dict[str, Any], tensors: list[Tensor]) -> Iterator[Hashable]:
    """What a kernel may branch on. A setting counts only on tensors large enough to show it."""
    counts = [tensor.numel() for tensor in tensors]
    if 0 in counts or (counts and max(counts) < 4):
        yield "empty" if 0 in counts else "scalar" if not tensors[0].ndim else "tiny"
        return
    kinds = {name: _kind(name, value) for name, value in named.items()}
    yield from kinds.items()
    yield tuple(kind for name, kind in kinds.items() if isinstance(named[name], (bool, str)))
    yield "same shapes", len({tensor.shape for tensor in tensors}) == 1


def _kind(name: str, value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, min(value.ndim, 2 if name == "other" else 5) if value.ndim != 3 else 2
    if isinstance(value, (list, tuple)):
        items = [_kind(name, item) for item in value]
        is_size = name in ("size", "output_size", "repeats", "split_sizes")
        return min(len(items), 3) if is_size else (min(len(items), 3), frozenset(items))
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return str(value) if not isinstance(value, complex) else "complex"
    if not math.isfinite(value) or value in (0, 1) or (value in (2, 3) and "dim" not in name):
        return str(float(value))
    return "negative" if value < 0 else "positive"
