"""What the `deepspeed` target offers."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
from pathlib import Path
from typing import Any, Mapping

from truestep import Config, Devices, Imitation, Option, RunSpec, Target, hookimpl, known_devices
from truestep_deepspeed import own_cases
from truestep_deepspeed.readings import Reading, explain, readings_of
from truestep_deepspeed.user_config import UserConfig, read_user_config

FROM_DEEPSPEED = (
    *("bf16", "fp16", "static_loss_scale", "dynamic_loss_scale", "schedule", "groups"),
    *("clipping", "accumulation", "recompute", "gradients", "optimizer_state", "evaluation"),
    *("checkpoint_listing", "module_outputs"),
)
# DeepSpeed does not save the random state, so resuming with dropout is the plugin's doing.
FROM_PLUGIN = ("dropout", "sparsity")
_NO_PLAN = ("awkward", "branching", "probe", "dropout_probe")
_PARTITIONING_CRASHES = (
    "partition_activations has a known fault: it crashes on a recomputed block that takes a None "
    "or a shared mask, as BERT's do (examples/faults/deepspeed_partition_activations.py)"
)
_LOOPS = ("managed", "predivided", "boundary", "no_sync", "torch_style", "unmanaged")
_COMPILED = {"optimizer": ("torch", "deepspeed"), "scheduler": ("torch", "deepspeed")}
_CHECKPOINTING = {"checkpointing": ("non_reentrant", "reentrant")}
_ZERO = {
    "buckets": ("several", "below_a_tensor", "one_tensor", "whole_model"),
    "accumulate": ("native", "fp32"),
}
_TAKES = {
    "zero0": (
        *("resume_dropout", "latest", "momentum_masks", "bert_pretraining"),
        *("lot_a", "cut_short", "converge_plain", "large_benchmarks"),
    ),
    "zero1": (
        *("later_steps", "dropout_masks", "loss_curve", "resume_trained", "recompute_bert"),
        *("lot_b", "converge_unit"),
    ),
    "zero2": (
        *("bert_variants", "unobserved", "splits", "resume_bert", "export", "handover"),
        *("weight_masks", "damage", "damage_given", "kernels"),
        *("lot_c", "converge_plain", "converge_plain_16"),
    ),
    "zero3": (
        *("bert_variants", "evaluation", "weights_only", "dropout_gradients"),
        *("lot_d", "cut_short", "converge_unit", "converge_unit_16"),
    ),
    "offload": ("bert_variants", "new_process_spare", "lot_e", "converge_plain"),
    # The last to run leaves the fewest libraries for a new process to import again.
    "pipeline": (
        *("dropout_loss", "evaluation_dropout", "recompute_dropout", "new_process"),
        *("lot_f", "converge_unit"),
    ),
}
"""Each configuration's shares of the secondary checks: see docs/coverage.md."""


def refuse(default_stage: int, spec: RunSpec) -> str | None:
    stage, loop = int(spec.variant("stage", str(default_stage))), spec.variant("loop")
    reasons = {
        "the loop matters only with accumulation": loop and spec.accumulation == 1,
        "no_sync does not work with partitioned gradients": loop == "no_sync" and stage > 1,
        "the unmanaged loop overlaps communication only at ZeRO 2": (
            loop == "unmanaged" and spec.variant("reduction") == "overlapped" and stage != 2
        ),
        "a plain backward() needs ZeRO": loop == "torch_style" and stage == 0,
        "reentrant checkpointing is a way to recompute": (
            spec.variant("checkpointing") and not spec.recompute
        ),
        "ZeRO 2 and 3 assert that a reentrant block reduces no layer twice": (
            spec.variant("checkpointing") and stage > 1 and spec.workload == "awkward"
        ),
        "accumulating in fp32 is for ZeRO in 16 bits": (
            spec.variant("accumulate") and (spec.precision == "fp32" or stage == 0)
        ),
        "of DeepSpeed's own optimizers only AdamW is judged": (
            spec.variant("optimizer") and spec.optimizer != "adamw"
        ),
        "DeepSpeed's scheduler needs a moving rate": (
            spec.variant("scheduler") == "deepspeed" and spec.schedule == "constant"
        ),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _refuse_in_autotp(spec: RunSpec) -> str | None:
    if (
        spec.workload.startswith(("bert", "gpt2", "gpt_unit", "kernel_"))
        or spec.workload in _NO_PLAN
    ):
        return "AutoTP needs a plan of which layers to split, and this model has none"
    return refuse(1, spec)


def _data_parallel(name: str, summary: str, zero: Mapping[str, Any], **more: Any) -> Config:
    stage = zero["stage"]
    unusable = {"no_sync"} if stage > 1 else {"torch_style"} if stage == 0 else set()
    loops = tuple(loop for loop in _LOOPS if loop not in unusable)
    return Config(
        name,
        summary,
        from_stack=(*FROM_DEEPSPEED, "branching", "export", "resharding"),
        from_plugin=(*FROM_PLUGIN, "token_weighting"),
        variants={"loop": loops, **(_ZERO if stage else {}), **_CHECKPOINTING, **_COMPILED, **more},
        full_only=("optimizer",),
        data={"config": {"zero_optimization": dict(zero)}},
        refuse=functools.partial(refuse, stage),
        replicated=True,
        distributed=True,
        takes=_TAKES.get(name),
        own_cases=own_cases.QUICK.get(name, ()),
        own_cases_full=own_cases.FULL.get(name, ()),
    )


_REDUCTIONS = ("scatter", "all_reduce", "overlapped", "not_contiguous", "round_robin")
_OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
DEEPSPEED = Target(
    name="deepspeed",
    summary="the DeepSpeed engine, on GPUs or else on its CPU accelerator",
    trainer="truestep_deepspeed.trainer:DeepSpeedTrainer",
    shares_checks=True,
    configs=(
        _data_parallel("zero0", "data parallel, nothing partitioned", {"stage": 0}),
        _data_parallel("zero1", "optimizer state partitioned", {"stage": 1}, reduction=_REDUCTIONS),
        _data_parallel("zero2", "gradients partitioned too", {"stage": 2}, reduction=_REDUCTIONS),
        _data_parallel("zero3", "parameters partitioned too", {"stage": 3}),
        _data_parallel(
            "offload",
            "the optimizer on the host; at stage 3, parameters too",
            _OFFLOAD,
            stage=("2", "1", "3"),
        ),
        Config(
            "pipeline",
            "one pipeline stage to a rank",
            from_stack=FROM_DEEPSPEED,
            from_plugin=FROM_PLUGIN,
            variants={"stage": ("0", "1"), **_CHECKPOINTING, **_COMPILED},
            full_only=("optimizer",),
            data={"config": {"zero_optimization": {"stage": 0}}, "pipeline": True},
            workload_traits=("stages",),
            refuse=functools.partial(refuse, 0),
            distributed=True,
            takes=_TAKES["pipeline"],
            most_ranks=4,
        ),
        Config(
            "autotp",
            "AutoTP, with a model's linear layers split over the ranks",
            from_stack=tuple(name for name in FROM_DEEPSPEED if name != "module_outputs"),
            variants={"stage": ("1", "0", "2")},
            data={"config": {"zero_optimization": {"stage": 1}}, "autotp": True},
            refuse=_refuse_in_autotp,
            spare_workload="gpt",
            distributed=True,
            level="full",
            takes=(),
        ),
    ),
    options=(
        Option(
            "config",
            "judge this ds_config.json in place of the built-in configurations",
            path="one",
        ),
        Option(
            "accelerator",
            "auto takes $DS_ACCELERATOR, or else GPUs if there are any",
            "auto",
            ("auto", "cuda", "cpu", "xpu", "npu", "hpu", "mlu", "sdaa"),
        ),
    ),
)


@hookimpl
def truestep_targets() -> list[Target]:
    return [DEEPSPEED]


@hookimpl
def truestep_configs(options: Mapping[str, str], ranks: int) -> list[Config] | None:
    if "config" not in options:
        return None
    user = read_user_config(Path(options["config"]).expanduser(), ranks)
    readings = readings_of(user)
    return [_user_config(options["config"], user, each, readings) for each in readings]


def _user_config(path: str, user: UserConfig, reading: Reading, all_: list[Reading]) -> Config:
    zero = reading.config["zero_optimization"]
    base = _data_parallel(reading.name, path, zero)
    # The file does not say how activations are recomputed, and says little of the loop.
    variants = {name: base.variants[name] for name in ("loop", "checkpointing")}
    is_managed = reading.config.get("managed_gradient_accumulation")
    if is_managed is not None and not is_managed:
        del variants["loop"]
    elif is_managed or (zero.get("overlap_comm") and zero["stage"] < 2):
        variants["loop"] = tuple(loop for loop in variants["loop"] if loop != "unmanaged")
    is_first, notes = reading is all_[0], [*user.notes, *explain(user, all_)]
    if (reading.config.get("activation_checkpointing") or {}).get("partition_activations"):
        notes.append(_PARTITIONING_CRASHES)
    return dataclasses.replace(
        base,
        from_stack=tuple(f for f in base.from_stack if f not in user.switched_off),
        from_plugin=(*base.from_plugin, *["muon"] * (reading.fixed.get("optimizer") == "muon")),
        variants=variants,
        own_cases=(),
        own_cases_full=(),
        fixed=reading.fixed,
        data={"config": reading.config, "path": path, "as_written": user.as_written},
        notes=tuple(notes) if is_first else (),
        unjudged=user.unjudged,
        takes=_shares(reading.layout) if len(user.stages) > 1 else None,
        part_of=None if is_first else all_[0].name,
    )


def _shares(layout: str) -> tuple[str, ...]:
    """The stages take turns as the built-in ones do, and ZeRO 2 stands in for the pipeline."""
    return (*_TAKES[layout], *(_TAKES["pipeline"] if layout == "zero2" else ()))


@hookimpl
def truestep_checks() -> list[Path]:
    return [Path(__file__).parent / "checks" / "test_onebit.py"]


@hookimpl
def truestep_stack_views() -> list[str]:
    return ["truestep_deepspeed.watched:DeepSpeedView"]


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]


@hookimpl
def truestep_imitations() -> list[Imitation]:
    unscaled = "it is ×0.5 as the loss scale changes, so it is unscaled by the new scale"
    clipped = "it is clipped by the norm of the first pipeline stage alone"
    lost = "after the resume, every group has the first group's settings"
    shared = "after the resume, the tensors share one count of steps that runs fast"
    rows = [
        ("unscaled_by_new_scale", "gradients", "UnscaledByNewScale", unscaled, ""),
        ("clipped_by_first_stage", "gradients", "ClippedByFirstStage", clipped, ""),
        ("clipped_by_first_stage", "gradients", "ClippedBySmallerStage", clipped, "smaller"),
        ("groups_lost_at_resume", "updates", "GroupsLostAtResume", lost, ""),
        ("step_count_shared", "updates", "StepCountShared", shared, ""),
        ("step_count_shared", "updates", "StepCountSharedByGroups", shared, "by_groups"),
    ]
    return [
        Imitation(cause, acts_on, f"truestep_deepspeed.imitations:{model}", words, form)
        for cause, acts_on, model, words, form in rows
    ]


@hookimpl
def truestep_devices(options: Mapping[str, str]) -> Devices | None:
    name = options["accelerator"]
    if name == "auto":
        is_intels = shutil.which("xpu-smi") and not shutil.which("nvidia-smi")
        name = os.environ.get("DS_ACCELERATOR") or ("xpu" if is_intels else "cuda")
    return known_devices(name)
