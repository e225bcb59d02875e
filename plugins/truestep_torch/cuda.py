"""The `gpu` target: the same loop, with what only CUDA needs."""

from __future__ import annotations

import dataclasses
import gc
import os
from typing import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep import Backend, Context, RunSpec, SetupError, Site, Unsupported
from truestep_torch.trainer import TorchTrainer


class CudaTrainer(TorchTrainer):
    @classmethod
    def backend(cls, site: Site) -> Backend:
        if not torch.cuda.is_available():
            built = torch.version.cuda or torch.version.hip
            problem = "finds no GPU" if built else "was built without CUDA"
            raise SetupError(
                f"torch {torch.__version__} {problem}; use --target cpu, or reach a GPU with "
                "--target-python or --target-launcher"
            )
        if site.options["deterministic"] == "on":
            # cuBLAS reads this once, at its first product.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        versions = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        if dist.is_available() and dist.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        return Backend(
            "cuda",
            True,
            torch.cuda.get_device_name(0),
            {name: str(version) for name, version in versions.items() if version},
            machine=torch.cuda.get_device_name(0),
        )

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        self.device = _this_ranks_gpu()
        self.tf32 = spec.variant("matmul") == "tf32"
        narrow = "tf32" if self.tf32 else spec.precision
        if narrow in ("tf32", "bf16") and torch.cuda.get_device_capability(self.device) < (8, 0):
            raise Unsupported(f"{narrow} needs a GPU of compute capability 8.0 or more")
        # All are set for every run, since the worker stays warm. cuDNN's TF32 is on by default.
        torch.cuda.set_device(self.device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.tf32
        torch.use_deterministic_algorithms(context.options["deterministic"] == "on")
        gc.collect()  # an earlier trainer's tensors would count towards the peak
        torch.cuda.reset_peak_memory_stats(self.device)
        super().__init__(model, spec, context)
        self.numerics = dataclasses.replace(self.numerics, tf32=self.tf32)

    def random_state(self) -> dict[str, Tensor]:
        return {**super().random_state(), "cuda": torch.cuda.get_rng_state(self.device)}

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        super().set_random_state(state)
        torch.cuda.set_rng_state(state["cuda"], self.device)

    def activity(self) -> Mapping[str, int]:
        if not self.tf32:
            return super().activity()
        # TF32 has no room for the last bit, which a float32 product keeps.
        fine = torch.full((256, 256), 1 + 2.0**-20, device=self.device)
        rounded = fine @ torch.eye(256, device=self.device) != fine
        return {**super().activity(), "rounding to TF32": int(rounded.any())}

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)


def _this_ranks_gpu() -> torch.device:
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if ranks > gpus:
        raise Unsupported(
            f"{ranks} ranks need a GPU each, and this node has {gpus}; "
            f"--target-ranks {gpus} runs on those"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
