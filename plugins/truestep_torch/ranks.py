"""The process group of a device, and meshes of its ranks."""

from __future__ import annotations

import functools
from typing import Any, Mapping

import torch
import torch.distributed as dist

from truestep import SetupError, Unsupported
from truestep_torch.abilities import is_refusal

_USUAL = {"cuda": "nccl", "xpu": "xccl"}


def process_group_for(device: torch.device, options: Mapping[str, str]) -> str:
    registered = getattr(dist.Backend, "default_device_backend_map", {}).get(device.type)
    return options.get("process_group") or _USUAL.get(device.type) or registered or "gloo"


def join_ranks(device: torch.device, options: Mapping[str, str] | None = None) -> None:
    name = process_group_for(device, options or {})
    if not dist.is_initialized():
        try:
            dist.init_process_group(name)
        except (AssertionError, ValueError) as error:
            raise SetupError(
                f"torch has no process group {name!r} ({error}); give --target-option "
                "process_group=NAME, and import=MODULE for the module that adds it"
            ) from None
    if device.type != "cpu" and (why := _why_no_collectives(device)):
        raise Unsupported(f"{name} has no collectives for {device.type}: {why}")


@functools.lru_cache(maxsize=None)
def _why_no_collectives(device: torch.device) -> str:
    try:
        dist.all_reduce(torch.ones(2, device=device))
    except RuntimeError as error:
        if not is_refusal(error):
            raise
        return str(error).partition("\n")[0][:200]
    return ""


@functools.lru_cache(maxsize=None)
def mesh_of(device_type: str, **sizes: int) -> Any:
    """Kept, since each new one starts process groups that last as long as the worker."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
