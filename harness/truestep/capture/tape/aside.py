"""Computing beside a script."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch.utils._mode_utils import no_dispatch


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Compute out of sight of autograd, autocast and every mode."""
    was_enabled = torch.is_grad_enabled()
    # Before torch 2.1 these are no context managers.
    guards = torch._C._DisableAutocast(), torch._C._DisableFuncTorch()
    try:
        with no_dispatch(), torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(False)
            yield
    finally:
        torch._C._set_grad_enabled(was_enabled)
        del guards
