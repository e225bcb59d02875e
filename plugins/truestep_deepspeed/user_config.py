"""A user's ds_config.json: what the cases take from it, what is scaled, and what is not judged."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep import RunSpec, SetupError, read_user_file
from truestep_deepspeed.schedules import MIRRORED_SCHEDULERS
from truestep_deepspeed.settings import SIZE_THRESHOLDS

_MOST_BYTES = 1 << 20
_MOST_ACCUMULATION = 8
# These change where and when DeepSpeed computes, and not what.
_SAME_ARITHMETIC = {
    "": """zero_optimization optimizer scheduler fp16 bf16 gradient_clipping data_types
        communication_data_type prescale_gradients gradient_predivide_factor steps_per_print
        wall_clock_breakdown memory_breakdown dump_state zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer activation_checkpointing checkpoint disable_allgather""",
    "zero_optimization": """stage contiguous_gradients reduce_scatter overlap_comm
        allgather_partitions use_multi_rank_bucket_allreduce round_robin_gradients
        offload_optimizer offload_param cpu_offload cpu_offload_param load_from_fp32_weights
        elastic_checkpoint ignore_unused_parameters memory_efficient_linear
        stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save""",
    "fp16": "enabled",
    "bf16": "enabled immediate_grad_update check_grad_overflow",
}
_REPORTING = ("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "comms_logger")
_SCALER = """loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
    min_loss_scale""".split()  # noqa: SIM905


@dataclass
class UserConfig:
    config: dict[str, Any]
    """What goes to DeepSpeed. Each case fills in the rest, and so every "auto"."""
    fixed: dict[str, Any] = field(default_factory=dict)
    switched_off: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def scaled(self, key: str, value: object, to: object) -> None:
        self.notes.append(f"scaled to the workload: {key} {value} -> {to}")

    def not_judged(self, key: str, value: object) -> None:
        shown = json.dumps(value)
        self.notes.append(f"NOT JUDGED, and left out: {key} = {shown} (the CPU cannot mirror it)")


def read_user_config(path: Path, ranks: int) -> UserConfig:
    text = read_user_file(path, "DeepSpeed config", _MOST_BYTES)
    try:
        raw = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(raw, dict):
            raise SetupError("it must be one JSON object, in braces")
        return _mirror(raw, ranks)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}"
        raise SetupError(f"{where}: {error.msg}; JSON has no comments or trailing commas") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply to be a DeepSpeed config") from None
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise SetupError(f"{repeated[0]} is given twice; keep one")
    return dict(pairs)


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(item) for key, item in value.items() if not _is_auto(item)}


def _section(table: dict[str, Any], key: str) -> dict[str, Any]:
    section = table.setdefault(key, {})
    if not isinstance(section, dict):
        raise SetupError(f"{key} is {json.dumps(section)}; give an object, in braces")
    return section


def _number(table: dict[str, Any], key: str, default: float, least: float = 0) -> float:
    value = table.get(key, default)
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, float))
        or not least <= value < math.inf
    ):
        raise SetupError(f'{key} is {json.dumps(value)}; give "auto" or a number from {least} up')
    return value


def _mirror(raw: dict[str, Any], ranks: int) -> UserConfig:
    if "bfloat16" in raw:
        raw["bf16"] = raw.pop("bfloat16")
    user = UserConfig(_without_auto(raw))
    _precision(user, raw)
    _batch(user, raw, ranks)
    _zero(user)
    _optimizer(user, raw)
    _scheduler(user)
    if not _is_auto(raw.get("gradient_clipping")):
        user.fixed["clip"] = _number(raw, "gradient_clipping", 1.0) or None
        if "gradient_clipping" not in raw:
            user.notes.append(
                "gradient_clipping is not set, so it is taken as 1.0, the default in 0.20"
            )
    for key in [key for key in _REPORTING if user.config.pop(key, None)]:
        user.notes.append(f"left out, since it only reports: {key}")
    for name, allowed in _SAME_ARITHMETIC.items():
        table = _section(user.config, name) if name else user.config
        for key in [key for key in table if key not in allowed.split()]:
            value = table.pop(key)
            if value and not (isinstance(value, dict) and value.get("enabled") is False):
                user.not_judged(f"{name}.{key}" if name else key, value)
    return user


def _precision(user: UserConfig, raw: dict[str, Any]) -> None:
    enabled = {name: _section(raw, name).get("enabled", False) for name in ("fp16", "bf16")}
    for name, value in enabled.items():
        if not (isinstance(value, bool) or _is_auto(value)):
            raise SetupError(f'{name}.enabled is {json.dumps(value)}; give true, false or "auto"')
    if all(value is True for value in enabled.values()):
        raise SetupError("fp16 and bf16 are both enabled; enable one")
    fp16 = _section(user.config, "fp16")
    scaling = "static" if _number(fp16, "loss_scale", 0) else "dynamic"
    given = {key: fp16.pop(key) for key in _SCALER if key in fp16}
    if enabled["fp16"]:
        user.switched_off.add("dynamic_loss_scale" if scaling == "static" else "static_loss_scale")
        user.scaled("fp16's scaler", json.dumps(given), f"a {scaling} scale that fits each model")
    if enabled["fp16"] is True:
        user.fixed.update(precision="fp16", loss_scaling=scaling)
    elif enabled["bf16"] is True or not any(enabled.values()):
        precision = "bf16" if enabled["bf16"] else "fp32"
        user.fixed.update(precision=precision, loss_scaling="none", overflow_step=None)
    else:
        user.switched_off |= {name for name, value in enabled.items() if not value}


def _batch(user: UserConfig, raw: dict[str, Any], ranks: int) -> None:
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    total, micro, turns = (
        int(_number(user.config, key, 1, least=1)) if key in user.config else 0 for key in keys
    )
    for key in keys:
        user.config.pop(key, None)
    if not turns and total and micro:
        if total % (micro * ranks):
            raise SetupError(
                f"train_batch_size {total} does not divide into micro-batches of {micro} on "
                f"{ranks} ranks; set gradient_accumulation_steps, or give your --target-ranks"
            )
        turns = total // (micro * ranks)
    if turns or not _is_auto(raw.get(keys[2])):
        user.fixed["accumulation"] = min(turns or 1, _MOST_ACCUMULATION)
    if turns > _MOST_ACCUMULATION:
        user.scaled(keys[2], turns, _MOST_ACCUMULATION)
    if (total or micro) and micro != RunSpec.micro_batch:
        rows = f"{RunSpec.micro_batch} rows to a micro-batch"
        user.scaled(keys[1] if micro else keys[0], micro or total, rows)


def _zero(user: UserConfig) -> None:
    zero = _section(user.config, "zero_optimization")
    if zero.setdefault("stage", 0) not in (0, 1, 2, 3):
        raise SetupError(f"zero_optimization.stage is {json.dumps(zero['stage'])}; give 0 to 3")
    zero["stage"] = int(zero["stage"])
    for key in [key for key in zero if key.replace("stage3_", "") in SIZE_THRESHOLDS]:
        share = SIZE_THRESHOLDS[key.replace("stage3_", "")]
        user.scaled(key, zero.pop(key), f"{share:.0%} of its parameters")
    for name in ("offload_optimizer", "offload_param"):
        if zero.get(name) and _section(zero, name).get("device") == "nvme":
            user.notes.append(f"NOT JUDGED: {name}.device = nvme; host memory is used in its place")
            zero[name] = {"device": "cpu"}
        if zero.get(name) and zero[name].get("ratio", 1) != 1:
            user.not_judged(f"{name}.ratio", zero[name].pop("ratio"))


def _optimizer(user: UserConfig, raw: dict[str, Any]) -> None:
    if "optimizer" not in raw:
        return
    optimizer = _section(user.config, "optimizer")
    kind, params = str(optimizer.get("type", "")).lower(), _section(optimizer, "params")
    as_written = _section(raw["optimizer"], "params")
    if kind == "adamw" or (kind == "adam" and params.get("adam_w_mode", True)):
        # torch's AdamW decays by default, and DeepSpeed's does not.
        decay = 0.01 if params.get("torch_adam") else 0.0
        defaults = {"lr": 1e-3, "eps": 1e-8, "weight_decay": decay}
        user.fixed["optimizer"] = "adamw"
        if not _is_auto(as_written.get("betas")):
            betas = params.get("betas", [0.9, 0.999])
            if not (isinstance(betas, list) and len(betas) == 2):
                raise SetupError(f"betas is {json.dumps(betas)}; give a list of two numbers")
            if not any(map(_is_auto, betas)):
                user.fixed["betas"] = tuple(_number({"betas": b}, "betas", 0) for b in betas)
    elif kind == "sgd":
        defaults = {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0}
        is_plain = not any(as_written.get(key) for key in ("momentum", "weight_decay"))
        user.fixed["optimizer"] = "sgd" if is_plain else "momentum"
    else:
        user.not_judged("optimizer", user.config.pop("optimizer"))
        return
    for key, default in defaults.items():
        if not _is_auto(as_written.get(key)):
            user.fixed[key] = _number(params, key, default)
    for key in [
        key for key in params if key not in (*defaults, "betas", "torch_adam", "adam_w_mode")
    ]:
        value = params.pop(key)
        if bool(value) != (key == "bias_correction"):
            user.not_judged(f"optimizer.params.{key}", value)


def _scheduler(user: UserConfig) -> None:
    if "scheduler" not in user.config:
        return
    scheduler = _section(user.config, "scheduler")
    if scheduler.get("type") not in MIRRORED_SCHEDULERS:
        user.not_judged("scheduler", user.config.pop("scheduler"))
        return
    params = _section(scheduler, "params")
    lengths = {"warmup_num_steps": RunSpec.warmup_steps, "total_num_steps": RunSpec.total_steps}
    for key, steps in lengths.items():
        if key in params:
            user.scaled(key, params.pop(key), steps)
    for key in ("warmup_min_lr", "warmup_min_ratio", "cos_min_ratio"):
        _number(params, key, 0)
    # The file's curve is declared in place of the cases' own.
    user.fixed["schedule"] = "constant"
    if scheduler["type"] != "WarmupCosineLR":
        user.fixed["groups"] = False  # these schedulers give every group the same rate
        if "warmup_max_lr" in params:
            user.fixed["lr"] = _number(params, "warmup_max_lr", 0, least=1e-12)
