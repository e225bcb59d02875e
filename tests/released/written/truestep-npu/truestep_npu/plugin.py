"""What the target offers. This runs in pytest's process, so it imports no torch and no SDK."""

from __future__ import annotations

from pathlib import Path

from truestep import Config, Target, hookimpl

# Each feature unlocks cases; `truestep targets npu` lists the others.
FEATURES = ("schedule", "groups", "clipping", "accumulation", "dropout", "gradients")


@hookimpl
def truestep_targets() -> list[Target]:
    trainer = "truestep_npu.trainer:NpuTrainer"
    config = Config("default", "one device", from_stack=FEATURES)
    return [Target("npu", "the npu stack", trainer, (config,))]


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]
