"""What the target offers. This runs in pytest's process, so it imports no torch."""

from __future__ import annotations

from pathlib import Path

from truestep import Config, RunSpec, Target, hookimpl

FROM_TORCH = (
    *("bf16", "fp16", "static_loss_scale", "dynamic_loss_scale"),
    *("schedule", "groups", "clipping", "accumulation", "recompute", "dropout", "sparsity"),
    *("branching", "gradients", "optimizer_state", "evaluation", "export"),
)
FROM_PLUGIN = (
    "lamb",
    "momentum_masks",
    "token_weighting",
    "checkpoint_listing",
    "never_overwrites",
)
VARIANTS = {"checkpointing": ("non_reentrant", "reentrant")}


def refuse(spec: RunSpec) -> str | None:
    if spec.momentum_mask is not None and spec.optimizer != "lamb":
        return "only this plugin's LAMB takes momentum masks"
    if spec.variant("checkpointing") == "reentrant":
        if not spec.recompute:
            return "reentrant checkpointing is a way to recompute"
        if spec.replicas > 1 and spec.workload == "awkward":
            return "DDP documents that it cannot find unused layers under reentrant checkpointing"
    return None


CPU = Target(
    name="cpu",
    summary="plain PyTorch on the CPU",
    trainer="truestep_torch.trainer:TorchTrainer",
    configs=(
        Config(
            "eager",
            "one process",
            from_stack=(*FROM_TORCH, "bit_exact"),
            from_plugin=FROM_PLUGIN,
            variants=VARIANTS,
            refuse=refuse,
        ),
        Config(
            "ddp",
            "DistributedDataParallel on gloo",
            from_stack=FROM_TORCH,
            from_plugin=FROM_PLUGIN,
            variants=VARIANTS,
            refuse=refuse,
            replicated=True,
            distributed=True,
        ),
    ),
)


@hookimpl
def truestep_targets() -> list[Target]:
    return [CPU]


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]
