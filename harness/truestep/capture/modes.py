"""Rearranging this thread's dispatch modes, which torch lets one only push and pop."""

from __future__ import annotations

from typing import Iterable

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


def take_modes_off() -> list[TorchDispatchMode]:
    """Return them with the lowest first."""
    return [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())][::-1]


def put_modes_on(modes: Iterable[TorchDispatchMode]) -> None:
    for mode in modes:
        _push_mode(mode)
