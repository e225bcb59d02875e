"""Adds RMSprop, and a target that runs it. This runs in pytest's process: it imports no torch."""

from __future__ import annotations

from pathlib import Path

from truestep import Config, Optimizer, Target, hookimpl

FEATURES = ("rmsprop", "schedule", "groups", "clipping", "gradients", "optimizer_state")


@hookimpl
def truestep_optimizers() -> list[Optimizer]:
    rmsprop = Optimizer(
        "rmsprop",
        rule="truestep_rmsprop.rule:Rmsprop",
        default_rate=2e-3,
        uses=("weight_decay", "betas", "eps"),
        slots=("square_avg",),
        is_adaptive=True,
    )
    return [rmsprop]


@hookimpl
def truestep_targets() -> list[Target]:
    trainer = "truestep_rmsprop.trainer:RmspropTrainer"
    config = Config("eager", "one process", from_stack=FEATURES)
    return [Target("rmsprop", "plain PyTorch with RMSprop", trainer, (config,))]


@hookimpl
def truestep_checks() -> list[Path]:
    return [Path(__file__).with_name("test_rmsprop.py")]
