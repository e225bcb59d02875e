"""Results that are whole numbers. They must be exact, but of tied elements any may be chosen."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

_ALONG = (
    *("max", "min", "argmax", "argmin", "topk", "sort", "argsort", "kthvalue", "median"),
    *("nanmedian", "mode", "cummax", "cummin"),
)
_EACH_ONCE = ("topk", "sort", "argsort")


def is_unordered(name: str, named: Mapping[str, object]) -> bool:
    return name == "topk" and not named["sorted"]


def wrong_choices(name: str, named: Mapping[str, Any], actual: Tensor, exact: Tensor) -> Tensor:
    """A mask of the elements that are wrong."""
    differs = actual != exact
    is_pool = "max_pool" in name and "backward" not in name
    if not (name in _ALONG or is_pool) or named.get("stable") or not differs.any():
        return differs
    source, dim = named["self"], named.get("dim")
    if is_pool:
        dim = -3 if "3d" in name else -2
        source, chosen, right = source.flatten(dim), actual.flatten(dim), exact.flatten(dim)
        dim = -1
    elif dim is None and name.startswith("arg"):
        source, chosen, right, dim = source.flatten(), actual.flatten(), exact.flatten(), 0
    elif dim is None or actual.dtype != torch.int64 or not source.ndim:
        return differs
    else:
        chosen, right = (t if t.ndim == source.ndim else t.unsqueeze(dim) for t in (actual, exact))
    inside = chosen.long().clamp(0, source.shape[dim] - 1)
    values, best = source.gather(dim, inside).double(), source.gather(dim, right).double()
    if is_unordered(name, named):
        values, best = values.sort(dim).values, best.sort(dim).values
    wrong: Tensor = (inside != chosen) | ((values != best) & ~best.isnan())
    if name in _EACH_ONCE:
        counts = torch.zeros(source.shape, dtype=torch.int64)
        wrong |= counts.scatter_add(dim, inside, torch.ones_like(inside)).gather(dim, inside) > 1
    return wrong.reshape(actual.shape)
