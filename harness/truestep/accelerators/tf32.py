"""Turning TF32 on or off, and seeing whether a device then uses it."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

import torch
import torch.nn.functional as F

OVERRIDES = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")


def set_tf32(is_on: bool) -> None:
    """Every switch, whatever a model's own code has set. cuDNN's is on by default."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # from torch 2.9, where the others fall back on it
        backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_on


@contextlib.contextmanager
def wide_partial_sums() -> Iterator[None]:
    """By default torch lets cuBLAS add partial products in 16 bits, which is then no fault."""
    switches = torch.backends.cuda.matmul
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    before = {name: getattr(switches, name) for name in names}
    try:
        for name in names:
            setattr(switches, name, False)
        yield
    finally:
        for name, value in before.items():
            setattr(switches, name, value)


def uses_tf32(device: torch.device) -> bool:
    """Whether a product or a convolution there loses a bit that float32 has and TF32 lacks."""
    ones, identity = torch.ones(256, 256), torch.eye(256)
    fine = (ones + 2.0**-20).to(device)
    results = [fine @ identity.to(device)]
    with contextlib.suppress(RuntimeError):  # a device may have no convolution
        results.append(F.conv2d(fine.view(1, 256, 16, 16), identity[..., None, None].to(device)))
    return any(torch.equal(result.cpu().view_as(ones), ones) for result in results)


def tf32_override() -> str:
    """The variable with which the environment turns TF32 on, if there is one."""
    return next((name for name in OVERRIDES if os.environ.get(name) == "1"), "")
