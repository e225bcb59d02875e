"""Recognising quantisation among plain operators, whichever library makes the calls.

Every recipe takes a tensor's largest size, multiplies by a scale, rounds, and casts to 8 bits.
Tensors are known by their storage, so views need no following, and none is kept alive.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, Callable, Generic, Sequence, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from truestep.capture.tape.arguments import tensors_in
from truestep.capture.tape.slots import is_plain, storage_of

Values = Callable[[Tensor], Tensor]
"""Gives numbers in float64 on the CPU, for some offsets in a storage. It computes only those."""
COPIES = frozenset(("_to_copy", "to", "clone", "contiguous", "reshape", "copy_"))
SCALINGS = frozenset(("mul", "mul_", "div", "div_"))
IN_PLACE = ("mul_", "div_")
CLAMPS = frozenset(("clamp", "clamp_", "clip", "clip_"))
ROUNDINGS = frozenset(("round", "round_", "floor", "floor_", "trunc", "trunc_", "ceil", "ceil_"))
SHIFTS = frozenset(("add", "add_"))
_SIZES = frozenset(("abs", "amax", "aminmax", "max"))
_FIRST = _SIZES | COPIES
_MASKS = frozenset(("where", "masked_fill", "masked_fill_", "nan_to_num", "bitwise_and", "__and__"))
_STEPS = COPIES | CLAMPS | ROUNDINGS | SHIFTS | _MASKS
LEAST_RANGE = 64
"""A number below this is not the largest of a format of 8 bits."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SWEPT_A_CALL = 8
_Note = TypeVar("_Note")


def is_8_bit(dtype: torch.dtype) -> bool:
    """Whether values are quantised to this type. e8m0 holds only scales."""
    return dtype == torch.int8 or str(dtype).startswith(("torch.float8_e4", "torch.float8_e5"))


def copied(name: str, args: Sequence[Any]) -> Tensor:
    """The tensor that one of `COPIES` reads."""
    source: Tensor = args[name == "copy_"]
    return source


def is_cast(name: str, args: Sequence[Any], result: Any) -> bool:
    """Whether a call casts wider floats to 8 bits."""
    if name not in COPIES or not isinstance(result, Tensor) or not is_8_bit(result.dtype):
        return False
    source = copied(name, args)
    return isinstance(source, Tensor) and source.is_floating_point() and source.element_size() > 1


def is_alias(operator: Any, args: Sequence[Any], result: Any) -> bool:
    """Whether a call only made a view. Inside a class of tensors, `to` and its like come whole."""
    may_copy = operator.overloadpacket.__name__ in COPIES
    return bool(operator.is_view) and not (may_copy and storage_of(result) != storage_of(args[0]))


def holds_8_bits(value: Any) -> bool:
    """Whether this is a tensor of a class that wraps quantised values and their scale."""
    flatten = getattr(type(value), "__tensor_flatten__", None)
    if flatten is None or hasattr(value, "placements"):  # a split tensor has no scale
        return False
    inner = (getattr(value, name) for name in flatten(value)[0])
    return any(type(own) is Tensor and is_8_bit(own.dtype) for own in inner)


class Notes(Generic[_Note]):
    """A note on each of some storages, which goes when the storage does."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[StorageWeakRef, _Note]] = {}
        self._calls = 0

    def __bool__(self) -> bool:
        return bool(self._notes)

    def of(self, value: Any) -> _Note | None:
        if not (self._notes and isinstance(value, Tensor) and is_plain(value)):
            return None
        found = self._notes.get(storage_of(value))
        return found[1] if found else None

    def put(self, tensor: Tensor, note: _Note | None) -> None:
        if note is None:
            self._notes.pop(storage_of(tensor), None)
        else:
            self._notes[storage_of(tensor)] = StorageWeakRef(tensor.untyped_storage()), note

    def sweep(self) -> None:
        """Drop the notes on storages that are gone. The more there are, the less often."""
        self._calls += 1
        if self._calls * _SWEPT_A_CALL >= len(self._notes) > 0:
            self._notes = {key: own for key, own in self._notes.items() if not own[0].expired()}
            self._calls = 0


@dataclass(frozen=True)
class Strides:
    """Where a tensor's elements lie. A position counts them in index order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, tensor: Tensor) -> Strides:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def offsets(self, positions: Tensor) -> Tensor:
        offsets = torch.full_like(positions, self.start)
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            offsets += positions % size * stride
            positions = positions // size
        return offsets

    def positions(self, offsets: Tensor) -> Tensor:
        """The inverse of `offsets`, for a tensor that fills its storage."""
        positions = torch.zeros_like(offsets)
        for size, stride in zip(self.shape, self.strides):
            positions = positions * size + offsets // max(stride, 1) % size
        return positions


def fills_its_storage(tensor: Tensor) -> bool:
    size = tensor.numel() * tensor.element_size()
    return 0 < size == tensor.untyped_storage().nbytes() and not tensor.is_meta


def values_in(tensor: Tensor, dtype: torch.dtype | None = None) -> Values:
    """What the tensor's storage holds, read as `dtype` or as its own type."""
    words, dtype = tensor.detach().view(_WORDS[tensor.element_size()]), dtype or tensor.dtype

    def values(offsets: Tensor) -> Tensor:
        flat = words.as_strided(
            (words.untyped_storage().nbytes() // words.element_size(),), (1,), 0
        )
        return flat[offsets.to(flat.device)].cpu().view(dtype).double()

    return values


def carried(values: Values, source: Tensor, result: Tensor) -> Values:
    """The values of `source`, at the offsets to which an elementwise call has taken them."""
    source = source if source.numel() == result.numel() else source.expand(result.shape)
    old, new = Strides.of(source), Strides.of(result)
    return values if old == new else lambda at: values(old.offsets(new.positions(at)))


def scale_in(name: str, args: Sequence[Any], kwargs: Any, result: Tensor) -> tuple[Any, Any]:
    """Of a multiplication or a division, what is scaled and the scale; or else two Nones."""
    if name not in SCALINGS or kwargs.get("rounding_mode"):
        return None, None
    for main, scale in (args[:2], args[1::-1]) if name == "mul" else (args[:2],):
        if isinstance(main, Tensor) and main.shape == result.shape:
            is_shared = not isinstance(scale, Tensor) or scale.numel() < main.numel()
            is_mask = isinstance(scale, Tensor) and scale.dtype == torch.bool
            if (is_shared or 0 in scale.stride()) and not is_mask:
                return main, scale
    return None, None


@dataclass(frozen=True)
class Scaled:
    """A tensor that may be on its way to a cast."""

    source: Values
    scale: Values = lambda at: torch.ones_like(at, dtype=torch.float64)
    has_scale: bool = False
    epsilon: float = 0.0
    """That of the narrowest type on the way."""
    bound: float = math.inf
    """The largest value that a clamp on the way lets through."""
    is_rounded: bool = False
    is_random: bool = False
    """Whether noise was added, as for stochastic rounding."""


class Scales:
    """Follows tensors from their scaling to their cast. Show it every call, after it is made."""

    def __init__(self) -> None:
        self.scaled: Notes[Scaled] = Notes()
        self._measured: Notes[bool] = Notes()
        self._has_cast = False

    def heeds(self, name: str) -> bool:
        """Whether a call of this operator may matter, which in most models few do."""
        return bool(self._has_cast or self._measured or self.scaled or name in _FIRST)

    def before(self, name: str, args: Sequence[Any]) -> None:
        """A tensor that is scaled in place must be copied first."""
        is_begun = name in IN_PLACE and self._has_cast and self._measured.of(args[0])
        if is_begun and fills_its_storage(args[0]):
            self._measured.put(args[0], None)
            self.scaled.put(args[0], Scaled(values_in(args[0].clone())))

    def after(
        self, name: str, args: Sequence[Any], kwargs: Any, result: Any, written: Sequence[Tensor]
    ) -> Scaled | None:
        """If this call is the cast of a scaled tensor, return how that came about."""
        found, is_measured = None, False
        if name in _SIZES and _is_wide(args[0]):
            self._measured.put(args[0], True)
        elif is_cast(name, args, result):
            self._has_cast = True
            found = self.scaled.of(source := copied(name, args))
            is_whole = is_plain(result) and source.shape == result.shape
            return found if found and found.has_scale and is_whole else None
        elif (self._measured or self.scaled or self._has_cast) and _is_whole(result):
            main, scale = scale_in(name, args, kwargs, result)
            if main is not None:
                found = self._scaling(main, scale, -1 if "div" in name else 1, result)
            elif (main := self.on_its_way(name, args)) is not None:
                found = _stepped(self.scaled.of(main), main, name, args, kwargs, result)
            is_measured = name in COPIES and bool(self._measured.of(copied(name, args)))
        for tensor in written if self._measured or self.scaled else ():
            self._measured.put(tensor, None)
            self.scaled.put(tensor, None)
        self._measured.sweep()
        self.scaled.sweep()
        if is_measured:
            self._measured.put(result, True)
        if found:
            self.scaled.put(result, found)
        return None

    def on_its_way(self, name: str, args: Sequence[Any]) -> Tensor | None:
        """The scaled tensor that this call takes a step nearer to its cast, if there is one."""
        is_mask = name in ("mul", "mul_") and any(t.dtype == torch.bool for t in tensors_in(args))
        if name not in _STEPS and not is_mask:
            return None
        operands = args if is_mask or name == "where" else [copied(name, args)]
        return next((own for own in operands if self.scaled.of(own)), None)

    def _scaling(self, main: Tensor, scale: Any, power: int, result: Tensor) -> Scaled | None:
        is_tensor, is_in_place = isinstance(scale, Tensor), storage_of(main) == storage_of(result)
        if not _is_wide(main) or not _is_wide(result) or (is_tensor and not is_plain(scale)):
            return None
        own = self.scaled.of(main)
        # A delayed or a fixed scale is one number, and need not come from this tensor.
        is_lone = self._has_cast and is_tensor and scale.numel() == 1
        if not is_in_place and (self._measured.of(main) or (is_lone and not own)):
            own = Scaled(values_in(main))
        if own is None or own.is_rounded or own.bound < math.inf:
            return None
        # Of two tensors, or with a small number first, either may be a factor of the model's own.
        if own.has_scale if is_tensor else not (own.has_scale or abs(scale) >= LEAST_RANGE):
            return None
        earlier = _carried_on(own, main, result)
        factor: Values = functools.partial(_constant, scale)
        if is_tensor:
            scale = scale.clone()  # a delayed scale is overwritten for the next step
            factor = carried(values_in(scale), scale, result)
        return dataclasses.replace(
            earlier,
            scale=lambda at: earlier.scale(at) * factor(at) ** power,
            has_scale=own.has_scale or is_tensor,
        )


def _is_whole(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and is_plain(value)
    return is_dense and value.numel() > 1 and fills_its_storage(value)


def _is_wide(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and is_plain(value)
    return is_float and value.element_size() > 1 and value.numel() > 1


def _constant(number: float, offsets: Tensor) -> Tensor:
    return torch.full_like(offsets, number, dtype=torch.float64)


def _carried_on(own: Scaled, main: Tensor, result: Tensor) -> Scaled:
    epsilon = torch.finfo(result.dtype).eps if result.is_floating_point() else 0.0
    source, scale = (carried(values, main, result) for values in (own.source, own.scale))
    return dataclasses.replace(own, source=source, scale=scale, epsilon=max(own.epsilon, epsilon))


def _stepped(
    own: Scaled | None, main: Tensor, name: str, args: Sequence[Any], kwargs: Any, result: Tensor
) -> Scaled | None:
    # Only a mask of bits may work on a view of whole numbers.
    is_same_kind = (_is_wide(main) and _is_wide(result)) or "and" in name
    if own is None or main.numel() != result.numel() or not is_same_kind:
        return None
    own = _carried_on(own, main, result)
    if name in COPIES:
        return own
    if not own.has_scale:
        return None
    if name in ROUNDINGS:
        return dataclasses.replace(own, is_rounded=True)
    if name in CLAMPS:
        high = args[2] if len(args) > 2 else kwargs.get("max")
        is_number = isinstance(high, (int, float))
        return dataclasses.replace(own, bound=min(own.bound, high)) if is_number else None
    if name not in SHIFTS:
        return own
    # Before rounding down, a half or some noise is added. Anything else is a zero point or a bias.
    shift, is_random = args[1], isinstance(args[1], Tensor)
    if is_random:
        is_small = _is_wide(shift) and shift.shape == main.shape and shift.abs().max() <= 1
    else:
        is_small = shift == 0.5
    return (
        dataclasses.replace(own, is_random=is_random) if is_small and not own.is_rounded else None
    )
