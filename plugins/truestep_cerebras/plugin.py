"""What the target offers. This runs in pytest's process, so it imports no torch."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Mapping

from truestep import Config, Devices, RunSpec, Target, hookimpl, known_devices
from truestep_cerebras import own_cases
from truestep_cerebras.settings import OPTIONS, Settings

# Not "bit_exact": a checkpoint drops strides, and LAMB's norms then sum in another order.
_EVERYWHERE = (
    *("bf16", "lamb", "schedule", "groups", "clipping", "sparsity", "evaluation"),
    "atomic_saves",  # cstorch.save renames a finished .tmp file
)
# The SDK refuses a path that exists, and leaves the choice of another to its caller.
_NAMING = ("checkpoint_listing", "never_overwrites")

EAGER = Config(
    "eager",
    "the SDK's CPU backend, with gradients and optimizer state in view",
    from_stack=(*_EVERYWHERE, "branching", "gradients", "optimizer_state", "module_outputs"),
    # On the CPU the SDK tiles no batch, has no recompute, and saves no random state.
    from_plugin=(*_NAMING, "accumulation", "recompute", "dropout"),
    own_cases=own_cases.QUICK,
    own_cases_full=own_cases.FULL,
)
REHEARSAL = Config(
    "rehearsal",
    "the appliance's jobs on the SDK's CPU backend: weights only, through checkpoints",
    from_stack=_EVERYWHERE,
    from_plugin=_NAMING,
)
_EAGER_TAKES = (
    *("bert_variants", "loss_curve", "unobserved", "resume_bert", "export", "recompute_bert"),
    *("bert_pretraining", "new_process", "converge_plain", "converge_plain_16", "large_benchmarks"),
    "operators",
)
CEREBRAS = Target(
    name="cerebras",
    summary="cerebras-pytorch: its CPU backend and validate-only, or a cluster",
    trainer="truestep_cerebras.trainer:CerebrasTrainer",
    configs=(
        dataclasses.replace(EAGER, takes=_EAGER_TAKES),
        dataclasses.replace(REHEARSAL, takes=("cut_short", "converge_unit", "converge_unit_16")),
    ),
    options=OPTIONS,
)


def refuse_on_cluster(settings: Settings, spec: RunSpec) -> str | None:
    tile = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else 1
    least = tile * settings.cluster.get("num_csx", 1)
    if spec.global_batch < least:
        return f"num_csx × micro_batch_size needs more rows; add --target-option batch={least}"
    if spec.variant("mode"):  # the plugin's own cases, which take no step
        return None
    if settings.compile_only:
        return "compile-only takes no step"
    if spec.workload == "bert_text":
        return "scenario A3's tolerance is for fp32, and a wafer multiplies in 16 bits"
    return None


@hookimpl
def truestep_targets() -> list[Target]:
    return [CEREBRAS]


@hookimpl
def truestep_configs(options: Mapping[str, str]) -> list[Config] | None:
    settings = Settings.read(options)
    if not settings.address:
        return None
    return [
        dataclasses.replace(
            REHEARSAL,
            name="compile_only" if settings.compile_only else "appliance",
            summary=f"the cluster at {settings.address}",
            # The CSX backend cannot turn mixed precision off, and traces a job's first batch alone.
            fixed={"precision": "bf16", "one_shape": True},
            refuse=functools.partial(refuse_on_cluster, settings),
            compiles=True,
            mounts_workdir=True,
        )
    ]


@hookimpl
def truestep_checks() -> list[Path]:
    return sorted((Path(__file__).parent / "checks").glob("test_*.py"))


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]


@hookimpl
def truestep_devices() -> Devices:
    """The cluster's own queue hands out wafers, and nothing here needs a GPU."""
    return Devices("cerebras", environment=known_devices("cpu").environment)
