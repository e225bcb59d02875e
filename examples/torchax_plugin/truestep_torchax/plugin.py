"""What the target offers. This runs in pytest's process, so it imports neither torch nor JAX."""

from pathlib import Path

from truestep import Config, Target, hookimpl

FEATURES = (
    *("bf16", "schedule", "groups", "clipping", "accumulation"),
    *("gradients", "several_shapes"),
)


@hookimpl
def truestep_targets() -> list[Target]:
    trainer = "truestep_torchax.trainer:TorchaxTrainer"
    config = Config("jit", "one jitted step, updated by optax", from_stack=FEATURES)
    return [Target("torchax", "JAX and XLA through torchax", trainer, (config,), compiles=True)]


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]
