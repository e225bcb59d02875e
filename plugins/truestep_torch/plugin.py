"""What the targets offer. This runs in pytest's process, so it imports no torch."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Mapping

from truestep import Config, Devices, Option, RunSpec, Target, hookimpl

FROM_TORCH = (
    *("bf16", "fp16", "static_loss_scale", "dynamic_loss_scale"),
    *("schedule", "groups", "clipping", "accumulation", "recompute", "dropout"),
    *("branching", "gradients", "optimizer_state", "evaluation", "export"),
)
FROM_PLUGIN = (
    "lamb",
    "momentum_masks",
    "token_weighting",
    "checkpoint_listing",
    "never_overwrites",
)
CHECKPOINTING = {"checkpointing": ("non_reentrant", "reentrant")}
FORMAT = {"format": ("torch_save", "dcp")}
COMPILERS = ("aot_eager_decomp_partition", "inductor")


def refuse(spec: RunSpec) -> str | None:
    if spec.momentum_mask is not None and spec.optimizer != "lamb":
        return "only this plugin's LAMB takes momentum masks"
    if spec.variant("checkpointing") and not spec.recompute:
        return f"{spec.variant('checkpointing')} checkpointing is a way to recompute"
    if spec.variant("mixed_precision") and spec.precision == "fp32":
        return "autocast is for bf16 and fp16"
    if spec.variant("matmul") and spec.precision != "fp32":
        return "TF32 is a way to multiply in fp32"
    return None


def refuse_in_ddp(spec: RunSpec) -> str | None:
    if spec.variant("checkpointing") == "reentrant" and spec.workload == "awkward":
        return "DDP documents that it cannot find unused layers under reentrant checkpointing"
    return refuse(spec)


EAGER = Config(
    "eager",
    "one process",
    from_stack=(*FROM_TORCH, "sparsity", "module_outputs", "bit_exact"),
    from_plugin=FROM_PLUGIN,
    variants={**CHECKPOINTING, **FORMAT},
    full_only=("format",),
    refuse=refuse,
)
DDP = dataclasses.replace(
    EAGER,
    name="ddp",
    summary="DistributedDataParallel",
    from_stack=(*FROM_TORCH, "sparsity", "module_outputs", "resharding"),
    refuse=refuse_in_ddp,
    replicated=True,
    distributed=True,
)
COMPILE = Config(
    "compile",
    "torch.compile on the whole model",
    from_stack=(*FROM_TORCH, "sparsity"),
    from_plugin=FROM_PLUGIN,
    variants={"checkpointing": ("non_reentrant", "memory_budget")},
    refuse=refuse,
    compiles=True,
)
FSDP2 = Config(
    "fsdp2",
    "fully_shard on each block, saved with torch.distributed.checkpoint",
    # torch's pruning renames parameters, which FSDP2 then no longer finds.
    from_stack=(*FROM_TORCH, "module_outputs", "resharding"),
    from_plugin=FROM_PLUGIN,
    variants={
        **CHECKPOINTING,
        "mixed_precision": ("policy", "autocast"),
        "reduce": ("last_time", "every_time"),
    },
    refuse=refuse,
    replicated=True,
    distributed=True,
)
_TAKES = {
    "eager": ("new_process", "bert_pretraining", "converge_plain", "large_benchmarks"),
    "ddp": ("converge_unit",),
    "compile": ("converge_plain", "converge_plain_16"),
    "fsdp2": ("converge_unit", "converge_unit_16"),
}
"""Kept apart, so that a plugin that builds on a configuration does not inherit its shares."""


def _with_shares(config: Config, **changes: Any) -> Config:
    return dataclasses.replace(config, takes=_TAKES[config.name], **changes)


def _compiler(default: str) -> Option:
    return Option(
        "compiler", "the backend of torch.compile", default, COMPILERS, configs=("compile",)
    )


CPU = Target(
    name="cpu",
    summary="plain PyTorch on the CPU",
    trainer="truestep_torch.trainer:TorchTrainer",
    configs=(
        *(_with_shares(config) for config in (EAGER, DDP)),
        *(_with_shares(config, level="full") for config in (COMPILE, FSDP2)),
    ),
    options=(_compiler("aot_eager_decomp_partition"),),
)
GPU = Target(
    name="gpu",
    summary="plain PyTorch on CUDA",
    trainer="truestep_torch.cuda:CudaTrainer",
    configs=tuple(
        _with_shares(config, variants={**config.variants, "matmul": ("fp32", "tf32")})
        for config in (EAGER, DDP, COMPILE, FSDP2)
    ),
    options=(
        _compiler("inductor"),
        Option("deterministic", "use only deterministic kernels", "on", ("on", "off")),
    ),
)


@hookimpl
def truestep_targets() -> list[Target]:
    return [CPU, GPU]


@hookimpl
def truestep_adapt_config(config: Config, options: Mapping[str, str]) -> Config | None:
    if config.name == "compile" and options.get("compiler") != "inductor":
        caveat = "no code was generated (--target-option compiler=inductor generates it)"
        return dataclasses.replace(config, caveat=caveat)
    if options.get("deterministic") != "off":
        return None
    features = tuple(feature for feature in config.from_stack if feature != "bit_exact")
    return dataclasses.replace(config, from_stack=features)


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]


@hookimpl
def truestep_devices(target: Target) -> Devices | None:
    gpus = Devices("gpu", ("nvidia-smi", "-L"), r"^GPU (\d+):", "CUDA_VISIBLE_DEVICES")
    return gpus if target.name == "gpu" else None
