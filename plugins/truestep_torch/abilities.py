"""What a device can do, found by trying it."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Callable, Mapping

import torch

_REFUSAL = re.compile(
    r"(not|n't|never)\W+(\w+\W+){0,2}?(implement|support|available)|un(implement|support)"
    r"|only support|could not run|no (\w+ ){0,2}(kernel|backend)|requires all the params"
    r"|unexpected keyword|sharding strategy",
    re.IGNORECASE,
)


def is_refusal(error: Exception) -> bool:
    """It says that something is not offered. Any other error is a fault, and must fail a case."""
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


def _float64(device: torch.device) -> bool:
    return (torch.ones(2, dtype=torch.float64).to(device) * 2).dtype == torch.float64


def _narrow(dtype: torch.dtype, device: torch.device) -> bool:
    weight = torch.ones(8, 8, device=device, requires_grad=True)
    with torch.autocast(device.type, dtype):
        product = torch.nn.functional.linear(weight, weight)
    product.float().sum().backward()
    return product.dtype == dtype


def _fp16(device: torch.device) -> bool:
    if not hasattr(torch.amp, "GradScaler"):  # before torch 2.3, only CUDA has one
        return device.type == "cuda"
    weight = torch.ones(2, device=device, requires_grad=True)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=1.0))
    scaler.update()
    return _narrow(torch.float16, device)


def _pinned_memory(device: torch.device) -> bool:
    return torch.ones(2).pin_memory().is_pinned()


_TRIALS: Mapping[str, Callable[[torch.device], bool]] = {
    "float64": _float64,
    "bf16": functools.partial(_narrow, torch.bfloat16),
    "fp16": _fp16,
    "pinned memory": _pinned_memory,
}


@functools.lru_cache(maxsize=None)
def lacking(device: torch.device) -> Mapping[str, str]:
    """With what the trial of each said."""
    found = {}
    for name, trial in _TRIALS.items() if device.type != "cpu" else ():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if not trial(device):
                    found[name] = "torch does not apply it there"
        except Exception as error:
            # The cases in that precision then run, and meet the error themselves.
            if name not in ("bf16", "fp16") or is_refusal(error):
                found[name] = str(error).partition("\n")[0][:200]
    return found
