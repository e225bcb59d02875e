"""The tour's quantised products, made as libraries for fp8 and int8 training make them."""

from __future__ import annotations

from typing import Callable, ContextManager

import torch
from torch import Tensor

_SHAPE = 48, 272
"""Multiples of 16, as kernels demand, and sums that overflow an accumulator of 16 bits."""


def _quantised(x: Tensor, dtype: torch.dtype, by_rows: bool) -> tuple[Tensor, Tensor]:
    """The values in 8 bits, and the scale that brings them back."""
    top = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    scale = (x.abs().amax(1, keepdim=True) if by_rows else x.abs().max()) / top
    scaled = x / scale if dtype.is_floating_point else (x / scale).round()
    return scaled.clamp(-top, top).to(dtype), scale


def in_8_bits(draw: Callable[..., Tensor], attempt: Callable[[str], ContextManager[None]]) -> None:
    x, y = (draw(*_SHAPE, dtype=torch.float32) for _ in range(2))
    with attempt("int8 among the "):
        (left, scale), (right, other) = (_quantised(t, torch.int8, True) for t in (x, x + y))
        torch._int_mm(left, right.t()) * scale * other.t()
    # Cubes reach from the largest number of a format down to its subnormal ones.
    for name in ("float8_e4m3fn", "float8_e5m2") if hasattr(torch, "float8_e4m3fn") else ():
        with attempt(f"{name} among the "):
            left, scale = _quantised(x**3, getattr(torch, name), by_rows=False)
            right, other = _quantised(y, torch.float8_e4m3fn, by_rows=False)
            left.float() * scale
            torch._scaled_mm(left, right.t(), scale_a=scale, scale_b=other, out_dtype=torch.float32)
