"""Samples of each cast to 8 bits, and of what is made of its result once the scale is undone."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.tape.arguments import by_name, tensors_in, written_by
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.scales import (
    COPIES,
    IN_PLACE,
    SCALINGS,
    Notes,
    Scaled,
    Scales,
    Strides,
    Values,
    carried,
    copied,
    fills_its_storage,
    is_alias,
    is_cast,
    scale_in,
    values_in,
)
from truestep.capture.tape.slots import is_plain

_ELEMENTS, _LEAST_ELEMENTS, _TERMS = 2048, 64, 1 << 16
"""The size of a sample. That of a product shrinks as its sums grow."""
_MOST_RECORDS, _MOST_SCALINGS = 1024, 4
_PRIME = 2654435761
_PRODUCTS = ("mm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")


@dataclass(frozen=True)
class Quantised:
    """A cast, or a reading of quantised values. Its samples are the rows of one stored tensor.

    A cast has the scaled values, and those that it gave. A reading has the right values, the size
    of their terms, and the values where they came nearest to those and after their last scale.
    """

    kind: str
    """`cast`; `values` for one tensor that is read back; or `product` for one of two."""
    dtype: str
    shape: tuple[int, ...]
    where: str
    content: str = ""
    epsilon: float = 0.0
    bound: float | None = None
    is_random: bool = False
    largest: float = 0.0
    """The largest size that went into a cast, in the whole tensor."""
    is_unscaled: bool = False
    """Whether a cast's scale is 1."""
    read_as: str = ""
    """The type as which a reading took the bytes, if that is not the one that they were cast to."""


@dataclass(eq=False)
class _Reading:
    record: Quantised
    nearest: Tensor | None = None
    last: Tensor | None = None
    is_due: bool = False
    """Whether a scale has been undone, or the bytes misread, so that the values should be right."""
    scalings: int = 0

    def offer(self, samples: Tensor) -> None:
        if self.nearest is None or _off(samples) < _off(self.nearest):
            self.nearest = samples
        self.last = samples


def _off(samples: Tensor) -> float:
    right, _, actual = samples
    off = float((actual - right).norm() / right.norm().clamp(min=1e-300))
    return math.inf if math.isnan(off) else off


@dataclass(frozen=True)
class _Meaning:
    """What the numbers of a storage stand for."""

    record: Quantised
    dtype: torch.dtype
    scale: Values | None = None
    """For the bytes of a cast, what they were multiplied by."""
    right: Values | None = None
    terms: Values | None = None
    reading: _Reading | None = None
    count: int = _ELEMENTS


def _sample(tensor: Tensor, count: int) -> Tensor:
    """Positions that are spread over the tensor, in step with no row and no block."""
    return torch.arange(min(count, tensor.numel()), device="cpu") * _PRIME % tensor.numel()


def _word(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


class QuantisedLog:
    """It changes no result, and reads only the elements that it keeps."""

    def __init__(self, where: Callable[[], str]) -> None:
        self._where, self._scales = where, Scales()
        self._meanings: Notes[_Meaning] = Notes()
        self._casts: list[tuple[Quantised, Tensor]] = []
        self._readings: list[_Reading] = []
        self._not_followed: dict[str, str] = {}

    def take(self, contents: dict[str, Tensor], not_kept: dict[str, str]) -> tuple[Quantised, ...]:
        """The records since the last call. Their samples, and what was left out, are added."""
        found, readings = self._casts, self._readings
        self._casts, self._readings, self._meanings = [], [], Notes()
        for own in readings:
            if own.is_due and own.nearest is not None and own.last is not None:
                found.append((own.record, torch.cat([own.nearest, own.last])))
        not_kept.update(self._not_followed)
        records: list[Quantised] = []
        for record, samples in found:
            records.append(dataclasses.replace(record, content=f"quantised{len(records)}"))
            contents[records[-1].content] = samples.flatten().view(torch.uint8)
        return tuple(records)

    def call(self, operator: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        name = operator.overloadpacket.__name__
        if not (self._meanings or self._scales.heeds(name)):
            return run()
        if name in IN_PLACE:
            self._aside(self._scales.before, name, args)
        result = run()
        if not is_alias(operator, args, result):
            self._aside(self._after, operator, args, kwargs, result)
        return result

    def _aside(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            with unseen():
                work(*arguments)
        except Exception as error:  # a device may lack a kernel that sampling needs
            self._not_followed.setdefault("quantisation", f"following it raised {error!r:.120}")
            self._scales, self._meanings = Scales(), Notes()
            self._readings.clear()  # they may still have had a scale coming

    def _after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = operator.overloadpacket.__name__
        is_collective = "c10d" in operator.namespace  # whose schemas hide what they write
        written = tensors_in(args) if is_collective else written_by(operator, args, kwargs)
        scaled = self._scales.after(name, args, kwargs, result, written)
        meaning = self._follow(operator, args, kwargs, result) if self._meanings else None
        if is_cast(name, args, result):
            meaning = self._cast(scaled, copied(name, args), result)
        for tensor in written if self._meanings else ():
            self._meanings.put(tensor, None)
        self._meanings.sweep()
        if meaning and fills_its_storage(result):
            self._meanings.put(result, meaning)

    def _cast(self, scaled: Scaled | None, given: Tensor, result: Tensor) -> _Meaning | None:
        dtype = _word(result.dtype)
        if scaled is None and result.dtype == torch.int8:
            return None  # whole numbers have other uses
        if scaled is None or len(self._casts) >= _MOST_RECORDS:
            why = "a step has too many" if scaled else "no scale was seen to lead to it"
            self._not_followed.setdefault(f"the scale of a cast to {dtype}", why)
            return None
        positions = _sample(result, _ELEMENTS)
        at = Strides.of(given).offsets(positions)
        scale, actual = scaled.scale(at), values_in(result)(Strides.of(result).offsets(positions))
        record = Quantised("cast", dtype, tuple(result.shape), self._where())
        figures = dataclasses.replace(
            record,
            epsilon=scaled.epsilon,
            bound=None if scaled.bound == math.inf else float(scaled.bound),
            is_random=scaled.is_random,
            largest=float(given.abs().max().nan_to_num()),
            is_unscaled=bool((scale == 1).all()),
        )
        self._casts.append((figures, torch.stack([scaled.source(at) * scale, actual])))
        return _Meaning(record, result.dtype, scale=carried(scaled.scale, given, result))

    def _follow(self, operator: Any, args: Any, kwargs: Any, result: Any) -> _Meaning | None:
        name, given = operator.overloadpacket.__name__, tensors_in([args, list(kwargs.values())])
        known = [(t, meaning) for t in given if (meaning := self._meanings.of(t))]
        if not known:
            return None
        is_dense = isinstance(result, Tensor) and is_plain(result) and fills_its_storage(result)
        if is_dense and name in _PRODUCTS and all(map(self._meanings.of, args[:2])):
            return self._product(by_name(operator, args, kwargs), args[0], args[1], result)
        main, meaning = known[-1 if name == "copy_" else 0]
        is_step = name in SCALINGS or (name in COPIES and main is copied(name, args))
        if is_dense and is_step and main.numel() == result.numel():
            is_scale = scale_in(name, args, kwargs, result)[0] is main
            return self._step(meaning, main, result, name in COPIES, is_scale)
        if name.startswith("addc") or operator.namespace != "aten":  # which may hold another scale
            for _, own in known:
                if own.reading and not own.reading.record.read_as:
                    own.reading.is_due = False
        return None

    def _read(self, meaning: _Meaning, tensor: Tensor) -> _Meaning | None:
        """The meaning of a tensor as an operand. The bytes of a cast begin a new reading."""
        if (scale := meaning.scale) is None:
            return meaning
        if tensor.element_size() > 1:
            return None
        whole = tensor.view(torch.uint8).as_strided((tensor.untyped_storage().nbytes(),), (1,), 0)
        values = values_in(whole.clone(), meaning.dtype)  # a buffer may be used again
        read_as = "" if tensor.dtype in (meaning.dtype, torch.uint8) else _word(tensor.dtype)
        record = dataclasses.replace(
            meaning.record, kind="values", where=self._where(), read_as=read_as
        )
        reading = _Reading(record, is_due=bool(read_as))
        return _Meaning(
            record, meaning.dtype, None, lambda at: values(at) / scale(at), None, reading
        )

    def _step(
        self, meaning: _Meaning, main: Tensor, result: Tensor, is_copy: bool, is_scale: bool
    ) -> _Meaning | None:
        if meaning.scale and is_copy and result.dtype == main.dtype:
            return dataclasses.replace(meaning, scale=carried(meaning.scale, main, result))
        own = self._read(meaning, main) if main.dtype != torch.uint8 else None
        if not (own and own.right and own.reading) or result.element_size() == 1:
            return None
        reading = own.reading
        reading.scalings += not is_copy
        if reading.scalings > _MOST_SCALINGS:
            return None
        terms = own.terms and carried(own.terms, main, result)
        own = dataclasses.replace(own, right=carried(own.right, main, result), terms=terms)
        reading.is_due |= is_scale
        self._offer(own, result)
        return own

    def _offer(self, meaning: _Meaning, result: Tensor) -> None:
        assert meaning.right
        assert meaning.reading
        at, reading = _sample(result, meaning.count), meaning.reading
        right = meaning.right(at)
        terms = meaning.terms(at) if meaning.terms else right.abs()
        if result.dtype == torch.float16:  # its small numbers have fewer bits
            terms = terms.clamp(min=torch.finfo(torch.float16).tiny)
        if reading.last is None and len(self._readings) < _MOST_RECORDS:
            self._readings.append(reading)
        reading.offer(torch.stack([right, terms, values_in(result)(at)]))

    def _product(self, named: Any, left: Tensor, right: Tensor, result: Tensor) -> _Meaning | None:
        operands = [self._read(m, t) for t in (left, right) if (m := self._meanings.of(t))]
        first, second = operands
        is_scaled = "scale_a" in named
        # The blocks of a product may be added up before their last scale.
        is_whole = is_scaled or (fills_its_storage(left) and fills_its_storage(right))
        if not (first and second and is_whole) or result.element_size() == 1:
            return None
        readings = [own.reading for own in (first, second) if own.reading]
        if any(own.record.kind == "product" for own in readings):
            return None
        if all(own.scalings for own in readings):
            return None  # an emulation, whose operands have been read back already
        values, terms = _sums(first, second, left, right, named.get("bias"), result)
        odd = next((own.record for own in readings if own.record.read_as), None)
        types = " and ".join(dict.fromkeys(own.record.dtype for own in readings))
        record = Quantised(
            "product", odd.dtype if odd else types, tuple(result.shape), self._where()
        )
        record = dataclasses.replace(record, read_as=odd.read_as if odd else "")
        reading = _Reading(record, is_due=is_scaled or any(own.is_due for own in readings))
        for own in readings:
            own.is_due = False
        count = max(_LEAST_ELEMENTS, min(_ELEMENTS, _TERMS // left.shape[1]))
        meaning = _Meaning(record, result.dtype, None, values, terms, reading, count)
        self._offer(meaning, result)
        return meaning


def _sums(
    first: _Meaning, second: _Meaning, left: Tensor, right: Tensor, bias: Any, result: Tensor
) -> tuple[Values, Values]:
    """The elements of the product of what two operands stand for, and the sizes of their terms."""
    rows, columns, own = map(Strides.of, (left, right, result))
    inner, width = right.shape
    added = None if bias is None else bias.flatten().cpu().double()

    @functools.lru_cache(maxsize=1)
    def both(offsets: Sequence[int]) -> tuple[Tensor, Tensor]:
        assert first.right
        assert second.right
        at = own.positions(torch.tensor(offsets, device="cpu"))[:, None]
        along = torch.arange(inner, device="cpu")
        terms = first.right(rows.offsets(at // width * inner + along))
        terms = terms * second.right(columns.offsets(along * width + at % width))
        sums = terms.sum(1) + (0 if added is None else added[at[:, 0] % width])
        return sums, terms.norm(dim=1).maximum(sums.abs())

    return lambda at: both(tuple(at.tolist()))[0], lambda at: both(tuple(at.tolist()))[1]


class InnerCalls(TorchDispatchMode):
    """Hands `call` the plain calls by which a class of tensors carries out one of its own."""

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        return self._call(func, args, kwargs or {})
