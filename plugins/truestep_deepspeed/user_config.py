"""A user's ds_config.json: what the cases take from it, what is scaled, and what is not judged."""

from __future__ import annotations

import copy
import difflib
from dataclasses import dataclass, field
from pathlib import Path

from truestep import RunSpec, SetupError
from truestep_deepspeed import keys, numeric_keys, schedules
from truestep_deepspeed.config_file import (
    AUTO,
    Section,
    coerced,
    count,
    number,
    read_config_file,
    section,
    shown,
)
from truestep_deepspeed.keys import Unjudged, Use
from truestep_deepspeed.settings import FOR_TORCH_OPTIMIZERS, SIZE_THRESHOLDS

_MOST_ACCUMULATION = 8
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass
class UserConfig:
    config: Section
    """What goes to the engine. Each case fills in the rest."""
    as_written: Section
    """The whole file, for DeepSpeed's parser."""
    fixed: dict[str, object] = field(default_factory=dict)
    switched_off: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    unjudged: dict[str, str] = field(default_factory=dict)
    stages: tuple[int, ...] = (0,)
    open_precisions: dict[str, dict[str, object]] = field(default_factory=dict)
    """Each 16-bit type that is "auto", with the fields of `RunSpec` that choose it."""
    open_offloads: list[str] = field(default_factory=list)
    """The sections whose device is "auto"."""
    given: list[str] = field(default_factory=list)
    harmless: list[str] = field(default_factory=list)
    varied: list[str] = field(default_factory=list)

    def scaled(self, key: str, value: object, to: object) -> None:
        self.notes.append(f"scaled to the workload: {key} {value} -> {to}")

    def not_judged(self, key: str, value: object, why: str) -> None:
        self.unjudged[key] = f"{shown(value)} is left out, since {why}"

    def leaves_open(self, table: Section, key: str) -> bool:
        """transformers or accelerate fills such an "auto" in from its own arguments."""
        if is_open := table.get(key) == AUTO:
            del table[key]
            self.varied.append(key)
        return is_open


def read_user_config(path: Path, ranks: int) -> UserConfig:
    written = read_config_file(path)
    user = UserConfig(copy.deepcopy(written), written)
    try:
        _respell(user.config)
        numeric_keys.check(user.config)
        _sort(user, user.config, keys.TOP)
        for mirror in (_precision, _zero, _optimizer, _scheduler, _clipping):
            mirror(user)
        _batch(user, ranks)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    lists = {
        "given to DeepSpeed as written": user.given,
        '"auto", so the cases choose': user.varied,
        "left out, since it bears on no result": user.harmless,
    }
    user.notes += [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]
    return user


def _respell(config: Section) -> None:
    """Older forms that DeepSpeed still reads."""
    if "bfloat16" in config:
        if config.get("bf16") not in (None, config["bfloat16"]):
            raise SetupError("DeepSpeed ignores bfloat16 beside bf16; keep one")
        config["bf16"] = config.pop("bfloat16")
    if isinstance(is_on := config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(is_on)}
        if "allgather_size" in config:
            config["zero_optimization"]["allgather_bucket_size"] = config.pop("allgather_size")


def _sort(user: UserConfig, table: Section, rules: keys.Table, prefix: str = "") -> None:
    """Account for every key, and leave in `table` those that the cases honour."""
    for key, value in list(table.items()):
        name, rule = prefix + key, rules.get(key)
        if rule is None:
            _refuse_if_misspelt(prefix, key, rules)
            user.not_judged(name, table.pop(key), "truestep knows no such key of DeepSpeed's")
        elif isinstance(rule, Unjudged) and not rule.is_off(value):
            user.not_judged(name, table.pop(key), rule.why)
        elif rule is Use.HARMLESS:
            user.harmless.append(name)
            del table[key]
        elif rule is Use.GIVEN or isinstance(rule, Unjudged):
            user.given.append(f"{name} = {shown(value)}")
        elif not isinstance(rule, Use) and value is not None:
            _sort(user, section(table, key), rule, f"{name}.")


def _refuse_if_misspelt(prefix: str, key: str, rules: keys.Table) -> None:
    """DeepSpeed ignores most keys that it does not know, and trains with its defaults."""
    if close := difflib.get_close_matches(key[:100].lower(), rules, n=1, cutoff=0.8):
        raise SetupError(f"DeepSpeed has no key {prefix + key!r}; did you mean {close[0]!r}?")
    places = {"": keys.TOP, **{n: t for n, t in keys.TOP.items() if isinstance(t, dict)}}
    homes = [name for name, table in places.items() if key in table]
    if len(homes) == 1:
        home = f"in {homes[0]}" if homes[0] else "at the top level"
        raise SetupError(f"DeepSpeed does not read {prefix + key!r}; {key} belongs {home}")


def _autocasts(user: UserConfig, is_alone: bool) -> bool:
    own = section(user.config, "torch_autocast")
    is_on = coerced(own.get("enabled", False), bool) is not False
    if is_on and is_alone and str(own.get("dtype")).lower().endswith(("bf16", "bfloat16")):
        own["enabled"] = True
        return True
    del user.config["torch_autocast"]
    if is_on:
        why = "truestep runs autocast only in bfloat16, on fp32 weights"
        user.not_judged("torch_autocast", own, why)
    elif own:
        user.harmless.append("torch_autocast")
    return False


def _precision(user: UserConfig) -> None:
    enabled = {}
    for name in ("bf16", "fp16"):
        value = enabled[name] = coerced(section(user.config, name).pop("enabled", False), bool)
        if not (isinstance(value, bool) or value == AUTO):
            raise SetupError(f'{name}.enabled is {shown(value)}; give true, false or "auto"')
    if _autocasts(user, is_alone=True not in enabled.values()):
        enabled = {"bf16": True, "fp16": False}
    chosen = [name for name, value in enabled.items() if value is True]
    if len(chosen) > 1:
        raise SetupError("fp16 and bf16 are both enabled; enable one")
    possible = chosen or [name for name, value in enabled.items() if value]
    scaler = {
        k: user.config["fp16"].pop(k) for k in keys.SCALER.split() if k in user.config["fp16"]
    }
    scale = {"loss_scale": coerced(scaler.get("loss_scale", 0), float)}
    scaling = (
        "dynamic" if scale["loss_scale"] == AUTO or not number(scale, "loss_scale", 0) else "static"
    )
    unscaled: dict[str, object] = {"loss_scaling": "none", "overflow_step": None}
    scaled: dict[str, object] = {"loss_scaling": scaling}
    fields = {"fp32": unscaled, "bf16": unscaled, "fp16": scaled}
    if "fp16" in possible:
        user.switched_off.add("dynamic_loss_scale" if scaling == "static" else "static_loss_scale")
        user.scaled("fp16's scaler", shown(scaler), f"a {scaling} scale that fits each model")
    for name in enabled.keys() - possible:
        for key in keys.PRECISIONS[name]:
            if user.unjudged.pop(f"{name}.{key}", None):
                user.harmless.append(f"{name}.{key}")
    if chosen or not possible:
        precision = chosen[0] if chosen else "fp32"
        user.fixed.update(precision=precision, **fields[precision])
        user.notes.append(f"every case trains in {precision}")
    else:
        user.switched_off |= enabled.keys() - possible
        user.open_precisions = {name: {"precision": name, **fields[name]} for name in possible}


def _clipping(user: UserConfig) -> None:
    if user.leaves_open(user.config, "gradient_clipping"):
        return
    user.fixed["clip"] = number(user.config, "gradient_clipping", 1.0) or None
    if "gradient_clipping" not in user.config:
        user.notes.append(
            "gradient_clipping is not set, so it is taken as 1.0, the default in 0.20"
        )


def _batch(user: UserConfig, ranks: int) -> None:
    total, micro, turns = (count(user.config, key) for key in BATCH_KEYS)
    *_, is_open = [user.leaves_open(user.config, key) for key in BATCH_KEYS]
    for key in BATCH_KEYS:
        user.config.pop(key, None)
    if total % ((micro or 1) * (turns or 1)):
        raise SetupError(
            f"train_batch_size {total} is no multiple of the micro-batch's size times the "
            "accumulation steps, so DeepSpeed refuses it on any number of ranks; correct one"
        )
    if not turns and total and micro:
        if total % (micro * ranks):
            raise SetupError(
                f"train_batch_size {total} does not divide into micro-batches of {micro} on "
                f"{ranks} ranks; set gradient_accumulation_steps, or give your --target-ranks"
            )
        turns = total // (micro * ranks)
    if turns or not is_open:
        user.fixed["accumulation"] = min(turns or 1, _MOST_ACCUMULATION)
    if turns > _MOST_ACCUMULATION:
        user.scaled(BATCH_KEYS[2], turns, _MOST_ACCUMULATION)
    if (total or micro) and micro != RunSpec.micro_batch:
        rows = f"{RunSpec.micro_batch} rows to a micro-batch"
        user.scaled(BATCH_KEYS[1] if micro else BATCH_KEYS[0], micro or total, rows)


def _zero(user: UserConfig) -> None:
    zero = section(user.config, "zero_optimization")
    stage = coerced(zero.get("stage", 0), int)
    user.stages = tuple(known for known in range(4) if stage in (known, AUTO))
    if not user.stages:
        raise SetupError(f'zero_optimization.stage is {shown(stage)}; give 0 to 3, or "auto"')
    zero["stage"] = user.stages[0]
    for key in [key for key in keys.SIZES if key in zero and not user.leaves_open(zero, key)]:
        plain, size = key.replace("stage3_", ""), zero.pop(key)
        if coerced(size, int) == 0:  # "never", on a model of any size
            zero[plain] = 0
            user.given.append(f"zero_optimization.{key} = 0")
        else:
            user.scaled(key, size, f"{SIZE_THRESHOLDS[plain]:.0%} of its parameters")
    for name in ("offload_optimizer", "offload_param"):
        device = (zero.get(name) or {}).get("device")
        if device == AUTO:
            user.open_offloads.append(name)
        elif device == "nvme":
            why = '"nvme" is not run; host memory is used in its place'
            user.unjudged[f"zero_optimization.{name}.device"] = why
            zero[name]["device"] = "cpu"


def _optimizer(user: UserConfig) -> None:
    optimizer = section(user.config, "optimizer")
    kind, params = str(optimizer.get("type")).lower(), section(optimizer, "params")
    if kind and not (kind.isascii() and kind.isidentifier()):
        raise SetupError(
            f'optimizer.type is {shown(optimizer["type"])}; give a name such as "AdamW"'
        )
    is_decoupled = kind == "adamw" or params.get("adam_w_mode", True)
    if kind in ("adam", "adamw") and (is_decoupled or not params.get("weight_decay")):
        _sort(user, params, keys.ADAM, "optimizer.params.")
        # torch's AdamW decays by default, and DeepSpeed's does not.
        decay = 0.01 if params.get("torch_adam") and is_decoupled else 0.0
        defaults = {"lr": 1e-3, "eps": 1e-8, "weight_decay": decay}
        user.fixed["optimizer"] = "adamw"
        _betas(user, params)
    elif kind == "muon" and is_decoupled:
        _sort(user, params, keys.MUON, "optimizer.params.")
        defaults = {"lr": 0.02, "momentum": 0.95, "eps": 1e-10, "weight_decay": 0.0}
        user.fixed.update(optimizer="muon", groups=False)
        params.setdefault("betas", [0.9, 0.95])
        _betas(user, params)
        user.switched_off |= {"gradients", "optimizer_state"}
        user.notes.append("Muon is judged on the probe, and each model's gradients under plain SGD")
    elif kind == "sgd":
        _sort(user, params, keys.SGD, "optimizer.params.")
        defaults = {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0}
        is_plain = not (params.get("momentum") or params.get("weight_decay"))
        user.fixed["optimizer"] = "sgd" if is_plain else "momentum"
        if any(user.stages) and "zero_allow_untested_optimizer" not in user.config:
            user.notes.append(
                "zero_allow_untested_optimizer is added; without it, ZeRO refuses to run SGD"
            )
    else:
        del user.config["optimizer"]
        if written := user.as_written.get("optimizer"):
            why = "the CPU follows only SGD, Muon, and Adam with decoupled decay or none"
            user.not_judged("optimizer", written, why)
        user.notes.append("the cases bring torch's own SGD and AdamW")
        for key, needed in FOR_TORCH_OPTIMIZERS.items():
            if user.config.pop(key, needed) != needed:
                user.notes.append(f"{key} is set to {shown(needed)}, to let those optimizers in")
        return
    for key, default in defaults.items():
        if not user.leaves_open(params, key):
            user.fixed[key] = number(params, key, default)


def _betas(user: UserConfig, params: Section) -> None:
    if params.get("betas") == [AUTO, AUTO]:
        params["betas"] = AUTO
    if not user.leaves_open(params, "betas"):
        betas = params.get("betas", [0.9, 0.999])
        if not (isinstance(betas, list) and len(betas) == 2) or AUTO in betas:
            raise SetupError(f'betas is {shown(betas)}; give "auto" or a list of two numbers')
        user.fixed["betas"] = tuple(number({"betas": beta}, "betas", 0) for beta in betas)


def _scheduler(user: UserConfig) -> None:
    scheduler = section(user.config, "scheduler")
    kind, params = str(scheduler.get("type")), section(scheduler, "params")
    if kind not in keys.SCHEDULERS or any(isinstance(value, list) for value in params.values()):
        del user.config["scheduler"]
        if written := user.as_written.get("scheduler"):
            why = f"the CPU follows only {', '.join(keys.SCHEDULERS)}, with one rate for all groups"
            user.not_judged("scheduler", written, why)
        return
    _sort(user, params, keys.SCHEDULERS[kind], "scheduler.params.")
    if params.get("warmup_type", "log") not in ("log", "linear"):
        wrong = shown(params["warmup_type"])
        raise SetupError(f'warmup_type is {wrong}, which DeepSpeed ignores; give "log" or "linear"')
    if kind in ("WarmupDecayLR", "LRRangeTest"):
        params.setdefault(schedules.PEAKS[kind], 1e-3)  # whatever the optimizer's rate is
    if kind == "OneCycle" and not params.keys() >= {"cycle_min_lr", "cycle_max_lr"}:
        raise SetupError("OneCycle needs cycle_min_lr and cycle_max_lr; give both")
    for key in list(params):
        user.leaves_open(params, key)
    for key, steps in schedules.LENGTHS.items():
        if key in params and params[key] != 0:
            user.scaled(key, count(params, key), steps)
    for key in ("warmup_min_lr", "warmup_min_ratio", "cos_min_ratio", "cycle_min_lr"):
        number(params, key, 0)
    # The file's curve is declared in place of the cases' own.
    user.fixed["schedule"] = "constant"
    if peak := schedules.PEAKS.get(kind):
        user.fixed["groups"] = False  # the file gives every group the same rate
        if peak in params:
            user.fixed["lr"] = number(params, peak, 0, least=1e-12)
