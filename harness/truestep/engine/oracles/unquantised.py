"""A quantised model without its rounding, or with only the rounding that its formats explain."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map

from truestep.capture.tape.arguments import tensors_in, written_by
from truestep.capture.tape.formulas import formula_for
from truestep.capture.tape.scales import (
    CLAMPS,
    COPIES,
    LEAST_RANGE,
    ROUNDINGS,
    Notes,
    Scales,
    copied,
    fills_its_storage,
    holds_8_bits,
    is_alias,
    is_cast,
)
from truestep.capture.tape.slots import is_plain
from truestep.engine.measure.formats import MOST_LOST, largest_in, rounded_to


class Unquantised(TorchDispatchMode):
    """Beside each tensor of 8 bits it keeps the unrounded values, and computes with those.

    A `twin` rounds them as the format must. Each but twin 0 does so under another scale.
    """

    def __init__(self, twin: int | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._twin, self._generator = twin, torch.Generator().manual_seed(twin or 0)
        self._scales = Scales()
        self._wide: Notes[Tensor] = Notes()
        self.casts = 0

    @classmethod
    def is_in_force(cls) -> bool:
        return any(isinstance(mode, cls) for mode in _get_current_dispatch_mode_stack())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given = tensors_in([args, list(kwargs.values())])
        if any(map(holds_8_bits, given)):
            return NotImplemented  # its class then makes plain calls, which come here
        if not all(map(is_plain, given)):
            return func(*args, **kwargs)
        self._scales.before(name, args)
        main = None if name in COPIES else self._scales.on_its_way(name, args)
        before = None if main is None else main.clone()
        result, written = func(*args, **kwargs), written_by(func, args, kwargs)
        if is_alias(func, args, result):
            return result
        is_scaled = self._scales.after(name, args, kwargs, result, written)
        wide = None
        if before is not None and (own := self._scales.scaled.of(result)):
            if name not in CLAMPS or own.bound >= LEAST_RANGE:  # fewer bits clip on purpose
                result.copy_(self._rounded(before, torch.int8) if name in ROUNDINGS else before)
        elif is_scaled and is_cast(name, args, result):
            self.casts += 1
            wide = copied(name, args).to(
                torch.promote_types(copied(name, args).dtype, torch.float32)
            )
            wide = wide if is_scaled.is_rounded else self._rounded(wide, result.dtype)
        elif isinstance(result, Tensor) and any(self._wide.of(t) is not None for t in given):
            wide = self._computed_wide(func, args, kwargs)
        for tensor in written:
            self._wide.put(tensor, None)
        if wide is not None and wide.shape == result.shape:
            self._keep(result, wide)
        return result

    def _rounded(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if self._twin is None:
            return values
        factor = 1 - float(torch.rand((), generator=self._generator)) / 4 if self._twin else 1
        top = largest_in(dtype)
        values = torch.where(values.abs() * (1 - MOST_LOST) <= top, values.clamp(-top, top), values)
        return rounded_to(values * factor, dtype) / factor

    def _keep(self, result: Tensor, wide: Tensor) -> None:
        if result.is_floating_point() and result.element_size() > 1:
            result.copy_(wide)
        elif fills_its_storage(result):
            flat = wide.new_empty(result.numel())
            flat.as_strided(result.shape, result.stride()).copy_(wide)
            self._wide.sweep()
            self._wide.put(result, flat)

    def _widened(self, value: Any) -> Any:
        if (flat := self._wide.of(value)) is None:
            return value
        return flat.as_strided(value.shape, value.stride(), value.storage_offset())

    def _computed_wide(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        name, (args, kwargs) = func.overloadpacket.__name__, tree_map(self._widened, (args, kwargs))
        found: Tensor | None = None
        if name in COPIES:
            found = copied(name, args)
            found = found.reshape(args[1]) if name == "reshape" else found
        elif name == "_int_mm":
            dtype = torch.promote_types(args[0].dtype, args[1].dtype)
            found = args[0].to(dtype) @ args[1].to(dtype)
        elif formula := formula_for(str(func)):
            found = formula(*args, **kwargs)
        elif name in ("mul", "div", "cat", "constant_pad_nd", "index", "index_select"):
            found = func(*args, **kwargs)
        return found
