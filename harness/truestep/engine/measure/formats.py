"""What the formats of 8 bits can hold, and the noise that rounding to them explains."""

from __future__ import annotations

import re

import torch
from torch import Tensor

MOST_LOST = 1 / 8
"""The share of a value that e5m2 may round away, and that a power of two as the scale may clip."""


def largest_in(dtype: torch.dtype) -> float:
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


def epsilon_of(dtype: torch.dtype) -> float:
    """The gap above 1. It comes from the name, since `finfo` has that of e5m2fnuz wrong."""
    bits = re.search(r"_e\dm(\d)", str(dtype))
    return 2.0 ** -int(bits[1]) if bits else 0.0


def gaps_at(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring numbers of the format, at each value."""
    if not dtype.is_floating_point:
        return torch.ones_like(values)
    exponents = values.abs().clamp(min=torch.finfo(dtype).tiny).log2().floor()
    return exponents.exp2() * epsilon_of(dtype)


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers of the format, as if its range had no end."""
    gaps = gaps_at(values, dtype)
    return (values / gaps).round() * gaps
