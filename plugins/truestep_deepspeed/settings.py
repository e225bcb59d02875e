"""The config that DeepSpeed is given for one spec."""

from __future__ import annotations

import copy
import math
from typing import Any, Mapping, Sequence

from truestep import RunSpec
from truestep_deepspeed import schedules

# As shares of the model's parameters. At DeepSpeed's defaults a small model is one bucket, and
# ZeRO 3 never releases a parameter.
SIZE_THRESHOLDS = {
    "reduce_bucket_size": 0.5,
    "allgather_bucket_size": 0.5,
    "sub_group_size": 0.5,
    "prefetch_bucket_size": 0.5,
    "param_persistence_threshold": 0.02,
    "model_persistence_threshold": 1.0,
    "max_live_parameters": 0.75,
    "max_reuse_distance": 0.25,
}
FOR_TORCH_OPTIMIZERS = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
WITHOUT_ACCUMULATION = ("repeated", "summed", "retained")
"""Loops in which the engine is told of one micro-batch to a step, and gets several."""
_REDUCTIONS: dict[str, dict[str, bool]] = {
    "all_reduce": {"reduce_scatter": False},
    "overlapped": {"overlap_comm": True},
    "not_contiguous": {"contiguous_gradients": False},
    "round_robin": {"round_robin_gradients": True},
}


def engine_config(base: Mapping[str, Any], spec: RunSpec, sizes: Sequence[int]) -> dict[str, Any]:
    """`sizes` has the number of elements of each trainable tensor."""
    config: dict[str, Any] = {**FOR_TORCH_OPTIMIZERS, **copy.deepcopy(dict(base))}
    is_by_hand = spec.variant("loop") in WITHOUT_ACCUMULATION
    config.update(
        train_micro_batch_size_per_gpu=spec.micro_batch,
        gradient_accumulation_steps=1 if is_by_hand else spec.accumulation,
        gradient_clipping=spec.clip or 0.0,  # left out, it would be 1.0
    )
    config.setdefault("steps_per_print", 10**9)
    if spec.variant("mixed_precision") == "torch_autocast":
        config["torch_autocast"] = {"enabled": True, "dtype": "bfloat16"}
    config.setdefault("bf16", {})["enabled"] = spec.precision == "bf16" and not autocasts(config)
    config.setdefault("fp16", {})["enabled"] = spec.precision == "fp16"
    if spec.precision == "fp16":  # a scale set for any other precision could hide a fault
        config["fp16"].update(
            loss_scale=0 if spec.loss_scaling == "dynamic" else spec.first_loss_scale,
            initial_scale_power=int(math.log2(spec.loss_scale)),
            loss_scale_window=spec.scale_growth_steps,
            hysteresis=1,
        )
    if spec.variant("accumulate") == "fp32":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if spec.variant("activations") == "partitioned":
        config["activation_checkpointing"] = {"partition_activations": True}
    if spec.variant("loop") == "unmanaged":
        config["managed_gradient_accumulation"] = False
    _set_zero(config["zero_optimization"], spec, sizes)
    _set_optimizer(config, spec)
    _set_scheduler(config, spec)
    return config


def autocasts(config: Mapping[str, Any]) -> bool:
    return bool((config.get("torch_autocast") or {}).get("enabled"))


def _set_zero(zero: dict[str, Any], spec: RunSpec, sizes: Sequence[int]) -> None:
    if stage := spec.variant("stage"):
        zero["stage"] = int(stage)
        if stage == "3":
            zero["offload_param"] = {"device": "cpu"}
    zero.update(_REDUCTIONS.get(spec.variant("reduction"), {}))
    for key, share in SIZE_THRESHOLDS.items():
        zero.setdefault(key, math.ceil(share * sum(sizes)))
    buckets = {
        "below_a_tensor": max(sizes) - 1,
        "one_tensor": max(sizes),
        "whole_model": 2 * sum(sizes),
    }
    zero["reduce_bucket_size"] = buckets.get(spec.variant("buckets"), zero["reduce_bucket_size"])
    zero["allgather_bucket_size"] = math.ceil(zero["allgather_bucket_size"] / 64) * 64  # aligned


def leaves_optimizer_to_defaults(spec: RunSpec) -> bool:
    return spec.variant("settings") == "default" and bool(spec.variant("optimizer"))


def _set_optimizer(config: dict[str, Any], spec: RunSpec) -> None:
    if leaves_optimizer_to_defaults(spec):
        # `adam_w_mode` is on unless it is given, which shows only under a decay.
        decay = {"weight_decay": spec.weight_decay} if spec.weight_decay else {}
        own = {"torch_adam": True} if spec.variant("optimizer") == "torch_adam" else {}
        config["optimizer"] = {"type": "Adam", "params": {**decay, **own}}
        return
    if spec.variant("optimizer") == "deepspeed":
        config["optimizer"] = {"type": "AdamW", "params": {}}
    if "optimizer" in config:
        kind, arguments = torch_optimizer(spec)
        if kind == "SGD" and config["optimizer"]["type"].lower() != "sgd":
            config["optimizer"]["params"] = {}  # a step that reveals Muon's gradients
        config["optimizer"]["params"].update(arguments)
        if kind != "AdamW":  # for which the config names one of DeepSpeed's own
            config["optimizer"]["type"] = kind  # looked up in torch.optim, by this spelling


def torch_optimizer(spec: RunSpec) -> tuple[str, dict[str, object]]:
    """Its name in `torch.optim`, and its arguments. Each parameter group brings its own decay."""
    builders: dict[str, tuple[str, dict[str, object]]] = {
        "sgd": ("SGD", {"lr": spec.rate, "momentum": 0.0}),
        "momentum": ("SGD", {"lr": spec.rate, "momentum": spec.momentum}),
        "adamw": ("AdamW", {"lr": spec.rate, "betas": spec.betas, "eps": spec.eps}),
    }
    muons = {"momentum": spec.momentum, "weight_decay": spec.weight_decay}
    builders["muon"] = "Muon", {**builders["adamw"][1], **muons}
    return spec.algorithm.pick(builders)


def _set_scheduler(config: dict[str, Any], spec: RunSpec) -> None:
    if (kind := spec.variant("scheduler")) and spec.variant("settings") == "default":
        config["scheduler"] = {"type": kind, "params": schedules.required(kind, spec)}
        return
    if kind == "deepspeed":
        params = {"warmup_min_ratio": 0.25, "cos_min_ratio": spec.final_rate_factor}
        config["scheduler"] = {"type": "WarmupCosineLR", "params": params}
    elif kind:
        config["scheduler"] = {"type": kind, "params": schedules.example(kind, spec.rate)}
    if "scheduler" in config:
        schedules.fit(config["scheduler"]["type"], config["scheduler"]["params"], spec)
