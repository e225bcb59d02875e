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
    summary = "one jitted step, updated by optax"
    config = Config("jit", summary, from_stack=FEATURES, slow_compiler=True)
    return [Target("torchax", "JAX and XLA through torchax", trainer, (config,), compiles=True)]


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]
