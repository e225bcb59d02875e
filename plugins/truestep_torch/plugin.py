"""What the targets offer. This runs in pytest's process, so it imports no torch."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Mapping

from truestep import (
    Config,
    Devices,
    Imitation,
    Option,
    RunSpec,
    SetupError,
    Target,
    hookimpl,
    known_devices,
)
from truestep_torch import own_cases
from truestep_torch.compilers import COMPILERS, can_generate_code
from truestep_torch.meshes import FSDP2_TENSOR_PARALLEL, PIPELINE, TENSOR_PARALLEL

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
    from_stack=(*FROM_TORCH, "sparsity", "several_shapes", "symbolic_sizes"),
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
HSDP = dataclasses.replace(
    FSDP2,
    name="hsdp",
    summary="FSDP2 in two groups that each hold the whole model",
    mesh={"data": 2},
    level="full",
)

# These two are kept apart, so that a plugin that builds on a configuration does not inherit them.
_TAKES = {
    "eager": ("new_process", "operators", "bert_pretraining", "converge_plain", "large_benchmarks"),
    "ddp": ("converge_unit",),
    "compile": ("converge_plain", "converge_plain_16"),
    "fsdp2": ("converge_unit", "converge_unit_16"),
    "tensor_parallel": ("converge_plain",),
    "pipeline": ("converge_plain",),
}

IMPORT = Option(
    "import", "modules to import first, which add a device or a compiler", path="modules"
)
_OPTIONS = (
    IMPORT,
    Option("optimizer", "a class to train with in every case, as module:Class", path="modules"),
    Option("optimizer_arguments", 'its keyword arguments in JSON, as in {"lr": 0.001}'),
)
_PROCESS_GROUP = Option("process_group", "the backend of torch.distributed (default: the device's)")


def _target(name: str, summary: str, trainer: str, quick: int, *options: Option) -> Target:
    """The first `quick` configurations run at the quick level unasked."""
    every = (EAGER, DDP, COMPILE, FSDP2, TENSOR_PARALLEL, PIPELINE, HSDP, FSDP2_TENSOR_PARALLEL)
    configs = tuple(
        dataclasses.replace(
            config,
            from_stack=(*config.from_stack, *own_cases.optimizers_of(config.name)),
            own_cases=own_cases.QUICK.get(config.name, ()),
            own_cases_full=own_cases.FULL.get(config.name, ()),
            takes=_TAKES.get(config.name, ()),
            level="quick" if place < quick else "full",
        )
        for place, config in enumerate(every)
    )
    return Target(name, summary, f"truestep_torch.{trainer}", configs, (*options, *_OPTIONS))


def _compiler(default: str | None) -> Option:
    return Option("compiler", "any backend of torch.compile", default, configs=("compile",))


def _deterministic(default: str) -> Option:
    words = "deterministic kernels in the checks; 'always' for the benchmarks too"
    return Option("deterministic", words, default, ("on", "off", "always"))


def _with_tf32(config: Config) -> Config:
    return dataclasses.replace(config, variants={**config.variants, "matmul": ("fp32", "tf32")})


def _with_16_bits_later(config: Config) -> Config:
    narrow = tuple(spec for spec in config.own_cases if spec.variant("weights"))
    others = tuple(spec for spec in config.own_cases if spec not in narrow)
    return dataclasses.replace(
        config, own_cases=others, own_cases_full=config.own_cases_full + narrow
    )


CPU = _target("cpu", "plain PyTorch on the CPU", "trainer:TorchTrainer", 2, _compiler(None))
GPU = _target(
    *("gpu", "plain PyTorch on CUDA", "cuda:CudaTrainer", 4),
    *(_compiler("inductor"), _deterministic("on"), _PROCESS_GROUP),
)
GPU = dataclasses.replace(GPU, configs=tuple(map(_with_tf32, GPU.configs)))
TORCH = _target(
    *("torch", "plain PyTorch on any device", "device:DeviceTrainer", 2),
    Option("device", "a device of torch's, such as xpu, mps, rocm or npu", "cpu"),
    *(_compiler(COMPILERS[0]), _deterministic("off"), _PROCESS_GROUP),
)
# A device that falls back to the CPU's kernels inherits a fault of theirs on 16-bit weights.
TORCH = dataclasses.replace(TORCH, configs=tuple(map(_with_16_bits_later, TORCH.configs)))


@hookimpl
def truestep_targets() -> list[Target]:
    return [CPU, GPU, TORCH]


@hookimpl
def truestep_adapt_config(config: Config, options: Mapping[str, str], ranks: int) -> Config:
    changes: dict[str, Any] = {}
    if options.get("deterministic") == "off":
        changes["from_stack"] = tuple(name for name in config.from_stack if name != "bit_exact")
    if config.name == "pipeline":
        changes["min_accumulation"] = 2 * ranks  # so that each of two calls fills it
    if config.name == "compile":
        changes.update(_for_compiler(config, options.get("compiler")))
    if "optimizer" in options or "optimizer_arguments" in options:
        changes.update(fixed=_given(options), from_plugin=(*config.from_plugin, "given"))
        changes.update(own_cases=(), own_cases_full=())
    return dataclasses.replace(config, **changes)


def _for_compiler(config: Config, name: str | None) -> dict[str, object]:
    if name == "inductor":
        return {"slow_compiler": True}
    if name in (None, COMPILERS[0]):
        but = ", but for the vision networks" * (name is None and can_generate_code())
        return {
            "caveat": f"no code was generated{but} (--target-option compiler=inductor generates it)"
        }
    variants = {key: values for key, values in config.variants.items() if key != "checkpointing"}
    note = f"{name} is asked to recompute, but whether it does cannot be seen"
    return {"variants": variants, "notes": (*config.notes, note)}


def _given(options: Mapping[str, str]) -> dict[str, object]:
    """The fields of a spec that name the user's own optimizer."""
    module, _, name = options.get("optimizer", "").rpartition(":")
    if not (module and name.isidentifier()):
        raise SetupError("give the option optimizer as module:Class, such as torch.optim:RMSprop")
    try:
        arguments = json.loads(options.get("optimizer_arguments", "{}"))
        rate = float(arguments.pop("lr")) if "lr" in arguments.keys() else None  # noqa: SIM118
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(
            f"optimizer_arguments cannot be read ({error}); give an object in JSON, such as "
            '{"lr": 0.001, "alpha": 0.9}'
        ) from None
    named = {"optimizer_class": f"{module}:{name}", "optimizer_arguments": json.dumps(arguments)}
    return {"optimizer": "given", "lr": rate, **named}


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]


@hookimpl
def truestep_imitations() -> list[Imitation]:
    pooled = "average pooling's backward pass divides by the whole window, over the edge too"
    piped = "the second call of the schedule divides the first call's gradients again"
    rows = [
        ("divided_by_whole_window", "DividedByWholeWindow", pooled),
        ("first_call_divided_again", "FirstCallDividedAgain", piped),
    ]
    return [
        Imitation(cause, "gradients", f"truestep_torch.imitations:{model}", words)
        for cause, model, words in rows
    ]


@hookimpl
def truestep_checks() -> list[Path]:
    return [Path(__file__).parent / "checks" / "test_traps.py"]


def device_kind(target: Target, options: Mapping[str, str]) -> str:
    return {"cpu": "cpu", "gpu": "cuda"}.get(target.name) or options["device"].strip().lower()


@hookimpl
def truestep_devices(target: Target, options: Mapping[str, str]) -> Devices | None:
    kind = device_kind(target, options)
    # A compiler that the user imports may take the CPU's tensors to a GPU.
    return None if kind == "cpu" and options.get("import") else known_devices(kind)
