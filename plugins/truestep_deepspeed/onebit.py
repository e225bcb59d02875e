"""Scenario B on the worker: DeepSpeed's real 1-bit optimizers, and what is seen of them."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any, Mapping

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep import Context, RunSpec, Unsupported
from truestep_deepspeed import runtime

WIDTH = 10
LAST_RELEASE = "0.19.6"
CPU_SUBSTITUTIONS = (
    "for the 1-bit optimizers on the CPU, numpy packs the bits, a scalar is reshaped for gloo's "
    "all_gather, and the test for fp16 support is overridden; the rest is DeepSpeed's own"
)
_LAMB = {
    **{"max_coeff": 0.3, "min_coeff": 0.01, "coeff_beta": 0.9},
    **{"factor_max": 1.0, "factor_min": 0.5, "factor_threshold": 0.1},
}


class _Packbits:
    """Stands in for the builder of an op that has no CPU version, and for the op."""

    def load(self) -> _Packbits:
        return self

    def packbits(self, values: Tensor, count: int, rank: int) -> Tensor:
        return torch.from_numpy(numpy.packbits((values >= 0).numpy()))

    def unpackbits(self, packed: Tensor, count: int, rank: int) -> Tensor:
        return torch.from_numpy(numpy.unpackbits(packed.numpy().ravel())).float() * 2 - 1


class _ReshapingComm:
    """The backend gathers a 0-d scale into slots of one element, which gloo rejects."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    def all_gather(self, slots: list[Tensor], tensor: Tensor, **options: Any) -> Any:
        return self._comm.all_gather(slots, tensor.reshape(slots[0].shape), **options)


@functools.lru_cache(maxsize=None)
def _substitute_on_the_cpu() -> None:
    vars(importlib.import_module("deepspeed.ops.op_builder"))["PackbitsBuilder"] = _Packbits
    compressed = vars(importlib.import_module("deepspeed.runtime.comm.compressed"))
    compressed["dist"] = _ReshapingComm(compressed["dist"])


class _Run:
    """One engine of the scenario. Its mask keeps one row of the weight."""

    def __init__(self, context: Context, kind: str, freeze_step: int, row: int | None) -> None:
        deepspeed = runtime.start(context)
        on_gpus = runtime.accelerator_for(context.options) != "cpu"
        if importlib.util.find_spec("deepspeed.runtime.fp16.onebit") is None:
            raise Unsupported(
                f"deepspeed {deepspeed.__version__} has no 1-bit optimizers; the last release "
                f"with them is {LAST_RELEASE} (see `make onebit`)"
            )
        if not on_gpus:
            _substitute_on_the_cpu()
        self.is_lamb = kind == "lamb"
        self.generator = torch.Generator().manual_seed(context.seed)
        model = nn.Linear(WIDTH, WIDTH)
        groups: list[dict[str, Any]] = [
            {"params": [parameter], "weight_decay": 0.01} for parameter in model.parameters()
        ]
        if row is not None:
            mask = torch.zeros(
                WIDTH, WIDTH, device=deepspeed.get_accelerator().current_device_name()
            )
            mask[row] = 1
            # In fp16, Adam is given flattened parameters.
            groups[0]["exp_avg_mask"] = mask if self.is_lamb else mask.flatten()
        params = {
            "lr": 1.5e-4,
            "weight_decay": 0.01,
            "freeze_step": freeze_step,
            "comm_backend_name": "nccl"
            if deepspeed.get_accelerator()._name == "cuda"
            else "compressed",
            **(_LAMB if self.is_lamb else {}),
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "OneBitLamb" if self.is_lamb else "OneBitAdam", "params": params},
            "gradient_clipping": 1.0,
            "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 16},
        }
        self.engine = deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]

    def train(self, steps: int) -> None:
        for _ in range(steps):
            rows = torch.randn(1, WIDTH, generator=self.generator).to(self.engine.device).half()
            labels = torch.randint(WIDTH, (1,), generator=self.generator).to(self.engine.device)
            self.engine.backward(F.cross_entropy(self.engine(rows).float(), labels))
            self.engine.step()

    def seen(self) -> dict[str, Any]:
        optimizer = self.engine.basic_optimizer
        first = optimizer.param_groups[0]
        states = [optimizer.state[p] for group in optimizer.param_groups for p in group["params"]]
        if self.is_lamb:
            errors = len(optimizer.worker_errors) + len(optimizer.server_errors)
        else:
            errors = sum(key in s for s in states for key in ("worker_error", "server_error"))
        mask = first.get("exp_avg_mask")
        return {
            "mask_rows": None if mask is None else _live_rows(mask),
            "mask_sum": None if mask is None else float(mask.sum()),
            "momentum_rows": _live_rows(states[0]["exp_avg"]) if states[0] else [],
            "live_momentum": int(states[0]["exp_avg"].count_nonzero()) if states[0] else 0,
            "error_buffers": errors,
            "compressed": bool(
                optimizer.lamb_freeze_key if self.is_lamb else optimizer.adam_freeze_key
            ),
            **{
                key: [float(state[key]) if key in state else None for state in states]
                for key in ("scaling_coeff", "lamb_coeff_freeze", "last_factor")
            },
        }


def _live_rows(tensor: Tensor) -> list[int]:
    return [row for row, values in enumerate(tensor.reshape(WIDTH, WIDTH)) if values.any()]


def scenario(context: Context, spec: RunSpec, kind: str) -> Mapping[str, Any]:
    """Train, save and load as scenario B says, and return what was seen at each point."""
    seen, folder = {}, str(context.scratch)
    first = _Run(context, kind, freeze_step=2, row=0)
    first.train(15)
    seen["trained"] = first.seen()
    first.engine.save_checkpoint(folder)
    torch.distributed.barrier()
    seen["saved"] = first.seen()
    first.engine.destroy()
    for name, freeze_step, row, steps in (("other_mask", 2, 1, 10), ("no_mask", 20, None, 40)):
        run = _Run(context, kind, freeze_step, row)
        run.train(steps)
        seen[f"{name} before"] = run.seen()
        run.engine.load_checkpoint(folder)
        seen[name] = run.seen()
        run.engine.destroy()
    is_substituted = runtime.accelerator_for(context.options) == "cpu"
    return {**seen, "notes": [CPU_SUBSTITUTIONS] if is_substituted else []}
