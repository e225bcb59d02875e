"""The same loop on any PyTorch device, with what its module `torch.NAME` offers."""

from __future__ import annotations

import gc
import os
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep import Backend, Batch, Context, RunSpec, SetupError, Site, Unsupported, uses_tf32
from truestep_torch import abilities, memory
from truestep_torch.ranks import process_group_for
from truestep_torch.trainer import TorchTrainer, import_named


class DeviceTrainer(TorchTrainer):
    default_device = "cpu"

    @classmethod
    def find(cls, options: Mapping[str, str]) -> torch.device:
        import_named(options)
        name = options.get("device", cls.default_device).strip().lower()
        try:
            device = torch.device("cuda" if name in ("rocm", "hip") else name)
        except RuntimeError:
            device = None
        if device is None or not hasattr(torch, device.type):
            raise SetupError(
                f"torch has no device {name!r}; check the name, or give the module that adds it, "
                f"as in --target-option import=torch_{name.partition(':')[0]}"
            )
        return device

    @classmethod
    def backend(cls, site: Site) -> Backend:
        if (named := cls.find(site.options)).type == "cpu":
            return super().backend(site)
        if not _ask(named, "is_available", True):
            raise SetupError(
                f"torch {torch.__version__} {_why_absent(named)}; use --target cpu, or reach one "
                "with --target-python or --target-launcher"
            )
        if named.type == "cuda" and site.options.get("deterministic", "on") != "off":
            # cuBLAS reads this once, at its first product.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        cls.check_compiler(site)
        device = this_ranks(named)
        model = str(_ask(device, "get_device_name", device.type, device.index))
        lacks = ", ".join(abilities.lacking(device))
        versions = {
            module.__name__: module.__version__
            for module in import_named(site.options)
            if hasattr(module, "__version__")
        }
        return Backend(
            device.type,
            not getattr(getattr(torch, device.type), "is_stand_in", False),
            model + f", which lacks {lacks}" * bool(lacks),
            {**versions, **_cuda_versions(device)},
            machine=model,
        )

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        named = self.find(context.options)
        self.device = device = named if named.type == "cpu" else this_ranks(named)
        self.tf32 = spec.variant("matmul") == "tf32"
        if device.type != "cpu":
            _require_one_each(device, context.options)
            if why := abilities.lacking(device).get(spec.precision):
                raise Unsupported(f"{device.type} has no {spec.precision}: {why}")
            # All are set for every run, since the worker stays warm.
            _ask(device, "set_device", None, device.index)
            self._set_kernels(spec, context)
            _ask(device, "manual_seed", None, context.seed)
            gc.collect()  # an earlier trainer's tensors would count towards the peak
            _ask(device, "reset_peak_memory_stats")
        super().__init__(model, spec, context)

    def _set_kernels(self, spec: RunSpec, context: Context) -> None:
        if self.device.type == "cuda":
            narrow = "tf32" if self.tf32 else spec.precision
            if narrow in ("tf32", "bf16") and torch.cuda.get_device_capability() < (8, 0):
                raise Unsupported(f"{narrow} needs a GPU of compute capability 8.0 or more")
        asked = context.options.get("deterministic")
        torch.use_deterministic_algorithms(
            asked == "always" or (asked == "on" and not context.timed)
        )

    def step(self, batch: Batch) -> float:
        try:
            return super().step(batch)
        except RuntimeError as error:
            kernel, is_absent, _ = str(error).partition(" does not have a deterministic")
            if not is_absent:
                raise
            raise Unsupported(
                f"{kernel.splitlines()[-1]} has no deterministic form; "
                "give --target-option deterministic=off"
            ) from None

    def random_state(self) -> dict[str, Tensor]:
        own = _ask(self.device, "get_rng_state", None, self.device)
        return {**super().random_state(), **({} if own is None else {self.device.type: own})}

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        super().set_random_state(state)
        if self.device.type in state:
            _ask(self.device, "set_rng_state", None, state[self.device.type], self.device)

    def activity(self) -> Mapping[str, int]:
        if not self.tf32:
            return super().activity()
        return {**super().activity(), "rounding to TF32": int(uses_tf32(self.device))}

    def peak_memory(self) -> int | None:
        peak: int | None = _ask(self.device, "max_memory_allocated")
        return peak

    def memory_in_use(self) -> int | None:
        count: int | None = _ask(self.device, "memory_allocated")
        if count is None:  # as MPS names it
            count = _ask(self.device, "current_allocated_memory")
        # A count of 0 beside a model's weights is a function that was never written.
        return count or super().memory_in_use()

    def trips_to_host(self, batches: Sequence[Batch]) -> Mapping[str, int] | None:
        if self.device.type == "cpu":
            return None
        return memory.trips_during(lambda: self.run(batches, lambda loss: None), self.device)

    def synchronize(self) -> None:
        _ask(self.device, "synchronize")


def _ask(device: torch.device, name: str, default: Any = None, *arguments: Any) -> Any:
    """Call a function of the device's module. torch obliges a vendor to write only a few."""
    function = getattr(getattr(torch, device.type), name, None)
    return default if function is None else function(*arguments)


def _why_absent(device: torch.device) -> str:
    if device.type != "cuda":
        return f"finds no {device.type} device"
    return "finds no GPU" if torch.version.cuda or torch.version.hip else "was built without CUDA"


def _cuda_versions(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {}
    versions = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    versions["cudnn"] = torch.backends.cudnn.version()
    if dist.is_available() and dist.is_nccl_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return {name: str(version) for name, version in versions.items() if version}


def this_ranks(named: torch.device) -> torch.device:
    rank, count = int(os.environ.get("LOCAL_RANK", 0)), _ask(named, "device_count", 1)
    leased = os.environ.get("TRUESTEP_DEVICES", "").split(",")
    # Where a variable has hidden the others, the leased ones are numbered from 0.
    if count > len(leased) > rank and leased[rank].isdecimal():
        return torch.device(named.type, int(leased[rank]))
    return torch.device(named.type, ((named.index or 0) + rank) % max(1, count))


def _require_one_each(device: torch.device, options: Mapping[str, str]) -> None:
    ranks, count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _ask(device, "device_count", 1)
    if ranks > count and process_group_for(device, options) != "gloo":  # which lets them share
        raise Unsupported(
            f"{ranks} ranks need a {'GPU' if device.type == 'cuda' else 'device'} each, and this "
            f"node has {count}; --target-ranks {count} runs on those"
        )
