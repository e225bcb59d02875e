"""Other sizes for an example. Which dimensions must change together is found by trying."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truestep.capture.tape.arguments import by_name, numbers_in, tensors_in
from truestep.workloads.kernels.examples import Example

_MOST_TRIES, _MOST_RESULTS = 16, 64
_MATRICES = re.compile(
    r"linalg_(?!vector_norm|cross)|cholesky|_solve|lu_unpack|ormqr|geqrf|inverse|_lu_"
)
"""Operators whose matrices have a structure, so that only the number of them can change."""
_EACH_PLACE_ONCE = re.compile(r"\.scatter_?$|index_copy|index_put|put_?$|unpool|margin_loss")
_ORDERED = ("sorted_sequence", "boundaries", "sorter", "bins", "offsets", "lengths", "repeats")
_SIZES = ("size", "shape", "normalized_shape", "N", "C", "HxW", "output_size")
"""Arguments that repeat the size of a dimension."""
_LENGTHS = ("size", "steps", "n", "end")
"""Arguments that give the size of what a factory makes."""


@dataclass(frozen=True)
class Axis:
    """Dimensions that have one size, each as an operand's place and its dimension."""

    size: int
    dims: tuple[tuple[int, int], ...]
    in_arguments: bool = False


def results_of(example: Example) -> list[Tensor] | None:
    """What the CPU gives, or None if it refuses the call."""
    try:
        args, kwargs = example.arguments()
        results = tensors_in(example.function(*args, **kwargs))
    except Exception:
        return None
    is_odd = len(results) > _MOST_RESULTS or any(own.dtype == torch.complex32 for own in results)
    return None if is_odd else results


def encoded_by_name(example: Example) -> dict[str, Any]:
    return by_name(example.function, example.args, example.kwargs)


def with_arguments(example: Example, changes: Mapping[str, Any]) -> Example:
    names = list(encoded_by_name(example))
    args = [changes.get(name, value) for name, value in zip(names, example.args)]
    later = {name: value for name, value in changes.items() if name in names[len(args) :]}
    return example.replace(args=args, kwargs={**example.kwargs, **later})


def has_structure(example: Example) -> bool:
    return bool(_MATRICES.search(example.name))


def resized(example: Example, sizes: Mapping[Axis, int]) -> Example:
    shapes = [list(own.shape) for own in example.operands]
    changes: dict[str, object] = {}
    named = encoded_by_name(example)
    for axis, size in sizes.items():
        for place, dim in axis.dims:
            shapes[place][dim] = size
        for name in (_SIZES if axis.dims else _LENGTHS) if axis.in_arguments else ():
            if name in named:
                changes[name] = _replaced(changes.get(name, named[name]), axis.size, size)
    fill = {"fill": "tiled"} if has_structure(example) else {}
    operands = (
        dataclasses.replace(own, shape=tuple(shape), **fill)  # type: ignore[arg-type]
        for own, shape in zip(example.operands, shapes)
    )
    return with_arguments(example, changes).replace(operands=tuple(operands))


def _replaced(value: Any, old: int, new: int) -> Any:
    if isinstance(value, list) and old in value:
        last = len(value) - 1 - value[::-1].index(old)
        return [*value[:last], new, *value[last + 1 :]]
    return new if type(value) is int and value == old else value


def largest(example: Example) -> int | None:
    """The elements of its largest tensor, given or made. None if the call is not valid."""
    if (results := results_of(example)) is None:
        return None
    given = (math.prod(own.shape) for own in example.operands)
    return max((*given, *(result.numel() for result in results)), default=0)


def axes_of(example: Example) -> list[Axis]:
    """The sizes that can change, each without the others."""
    found, taken = [], _fixed(example)
    for place, own in enumerate(example.operands):
        for dim in reversed(range(len(own.shape))):
            if (place, dim) in taken or not own.shape[dim]:
                continue
            for axis in itertools.islice(_candidates(example, place, dim, taken), _MOST_TRIES):
                if _can_change(example, axis):
                    found.append(axis := _without_bystanders(example, axis, (place, dim)))
                    taken.update(axis.dims)
                    break
    named = encoded_by_name(example)
    if not example.operands or "steps" in named or example.name.startswith("aten.new_"):
        lengths = [named[name] for name in _LENGTHS if named.get(name)][:1]
        sizes = [own[-1] if isinstance(own, list) else own for own in lengths]
        return [Axis(size, (), True) for size in sizes if type(size) is int and size > 0]
    return found


def _can_change(example: Example, axis: Axis) -> bool:
    return fits(resized(example, {axis: axis.size * 2}))


def _without_bystanders(example: Example, axis: Axis, first: tuple[int, int]) -> Axis:
    """The first dimension alone, if the others have its size only by chance."""
    alone = dataclasses.replace(axis, dims=(first,))
    others = dataclasses.replace(axis, dims=tuple(own for own in axis.dims if own != first))
    is_apart = others.dims and _can_change(example, alone) and _can_change(example, others)
    return alone if is_apart else axis


def fits(example: Example) -> bool:
    """Whether the shapes are valid. Some of the CPU's kernels check none, and read past an end."""
    if re.search("norm|attention", example.name):
        shells = [torch.empty(own.shape, device="meta") for own in example.operands]
        args, kwargs = example.arguments(shells)
        try:
            example.function(*args, **kwargs)
        except NotImplementedError:
            pass
        except Exception:
            return False
    results = results_of(example)
    return results is not None and all(own.numel() for own in results[:1])


def _fixed(example: Example) -> set[tuple[int, int]]:
    """The dimensions along which other values would break what the operator takes for granted."""
    named, shapes = encoded_by_name(example), [own.shape for own in example.operands]
    places = [place for name in _ORDERED for place in numbers_in(named.get(name))]
    is_summed = named.get("accumulate") or named.get("reduce")
    if "as_strided" in example.name or "ctc" in example.name:
        places = list(range(len(shapes)))
    fixed = {(place, dim) for place in places for dim in range(len(shapes[place]))}
    if _EACH_PLACE_ONCE.search(example.name) and not is_summed:
        for place, own in enumerate(example.operands):
            dims = range(int("put" not in example.name and len(own.shape) > 1), len(own.shape))
            if "scatter" in example.name and own.shape:
                dims = range(start := named["dim"] % len(own.shape), start + 1)
            fixed.update((place, dim) for dim in dims if not own.source.is_floating_point())
    if has_structure(example) and shapes:
        batch = max(0, max(map(len, shapes)) - 2)
        fixed |= {(n, dim) for n, shape in enumerate(shapes) for dim in range(batch, len(shape))}
    return fixed


def _candidates(
    example: Example, place: int, dim: int, taken: set[tuple[int, int]]
) -> Iterator[Axis]:
    """Each other operand may share the size in one of its dimensions; most likely as aligned."""
    shape = example.operands[place].shape
    options: list[Sequence[tuple[int, int] | None]] = []
    for other, own in enumerate(example.operands):
        same = [n for n, size in enumerate(own.shape) if size == shape[dim]]
        same.sort(key=lambda n: (n - len(own.shape) != dim - len(shape), n != dim))
        free = [(other, n) for n in same if (other, n) not in taken]
        options.append([(place, dim)] if other == place else [*free, None])
    is_named = any(name in _SIZES for name in encoded_by_name(example))
    for dims in itertools.product(*options):
        for in_arguments in (False, True)[: 1 + is_named]:
            yield Axis(shape[dim], tuple(own for own in dims if own), in_arguments)


def ragged(example: Example, axes: Sequence[Axis], elements: int) -> Example:
    """With every size odd and unlike the others, so that no tile of any kernel fits."""
    side = (
        max(3, round(elements ** (1 / max(2, len(example.operands[0].shape)))) | 1)
        if axes and axes[0].dims
        else elements | 1
    )
    sizes: dict[Axis, int] = {}
    for number, axis in enumerate(axes):
        wanted = max(axis.size | 1, side + (10, 0, -2, 2)[number % 4])
        wanted = elements // 3 | 1 if len(axes) == 1 and axis.size == largest(example) else wanted
        for size in wanted, wanted + wanted % 2, axis.size * 2:
            tried = resized(example, {**sizes, axis: size})
            if fits(tried) and (largest(tried) or 0) <= 8 * elements:
                sizes[axis] = size
                break
    return resized(example, sizes)


def stretched(example: Example, axes: Sequence[Axis], along: Axis, rows: int) -> Stretching:
    """Shrink all other sizes until about `rows` elements lie beside each along this axis."""
    sizes = {along: along.size * 2}
    # A norm over one element is all rounding noise.
    for wanted in (3,) if re.search("_norm|var|std", example.name) else (3, 1):
        for axis in axes:
            tried = {**sizes, axis: wanted}
            is_wide = (largest(resized(example, sizes)) or 0) > rows * sizes[along]
            if axis != along and axis.size > wanted and is_wide and fits(resized(example, tried)):
                sizes = tried
    small, double = (largest(resized(example, {**sizes, along: along.size * n})) for n in (4, 8))
    return Stretching(example, sizes, along, small or 0, double or 0)


@dataclass(frozen=True)
class Stretching:
    example: Example
    sizes: Mapping[Axis, int]
    along: Axis
    small: int
    double: int
    """`small` and `double` are the largest tensor's elements at 4 and 8 times the axis's size."""

    def to(self, length: int, most: int) -> Example | None:
        """With this length, or the longest at which no tensor has over `most` elements."""
        if not (self.small and self.double):
            return None
        power = max(1.0, math.log2(self.double / self.small))
        length = min(length, int(8 * self.along.size * (most / self.double) ** (1 / power)) | 1)
        for size in length, length - length % self.along.size:  # a size may have to divide
            if (
                size
                and results_of(tried := resized(self.example, {**self.sizes, self.along: size}))
                is not None
            ):
                return tried
        return None
