"""The keys of a ds_config.json that take a number, checked without DeepSpeed, as a plan must."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator

from truestep import SetupError
from truestep_deepspeed import keys
from truestep_deepspeed.config_file import AUTO, Section, shown

# By section. These have a schema in DeepSpeed, which takes "2" for 2.
_WHOLE = {
    "zero_optimization": f"""{" ".join(keys.SIZES)} module_granularity_threshold
        stage3_module_granularity_threshold zero_hpz_partition_size""",
    "zero_optimization.offload_param": "buffer_count buffer_size max_in_cpu",
    "zero_optimization.offload_optimizer": "buffer_count",
    "fp16": "initial_scale_power loss_scale_window hysteresis",
    "tensor_parallel": "autotp_size",
    "flops_profiler": "profile_step top_modules",
}
_REAL = {
    "zero_optimization.offload_optimizer": "ratio cpuadam_cores_perc",
    "fp16": "loss_scale min_loss_scale",
}
# DeepSpeed uses these as they are written.
_UNCONVERTED = {
    "": """steps_per_print gradient_predivide_factor vocabulary_size sequence_parallel_size
        data_parallel_size""",
    "activation_checkpointing": "number_checkpoints",
    "aio": "block_size queue_depth thread_count intra_op_parallelism",
    "optimizer.params": "lr eps weight_decay momentum dampening muon_lr adam_lr freeze_step",
    "scheduler.params": """warmup_min_lr warmup_max_lr warmup_num_steps total_num_steps
        warmup_min_ratio cos_min_ratio last_batch_iteration lr_range_test_min_lr
        lr_range_test_step_size lr_range_test_step_rate cycle_min_lr cycle_max_lr decay_lr_rate
        decay_step_size cycle_first_step_size cycle_second_step_size cycle_first_stair_count
        cycle_second_stair_count cycle_min_mom cycle_max_mom decay_mom_rate""",
}
_DIGITS = re.compile(r"\s*\+?\d+(_\d+)*(\.0+)?\s*", re.ASCII)


def check(config: Section) -> None:
    for name, value in _given(config, _WHOLE):
        number = float(value) if isinstance(value, str) and _DIGITS.fullmatch(value) else value
        if not (isinstance(number, int | float) and _is_number(number) and number % 1 == 0):
            raise _refusal(name, value, "a whole number")
        if number < 0 and name.rpartition(".")[2] in keys.SIZES:
            raise _refusal(name, value, "a whole number from 0 up")
    for name, value in _given(config, _REAL):
        with contextlib.suppress(ValueError):
            value = float(value) if isinstance(value, str) else value
        if not _is_number(value):
            raise _refusal(name, value, "a number")
    for name, value in _given(config, _UNCONVERTED):
        by_group = isinstance(value, list) and name.startswith("scheduler.")
        each = value if isinstance(value, list) and by_group else [value]
        if value is not None and not all(map(_is_number, each)):
            raise _refusal(name, value, "a number")


def _given(config: Section, names: dict[str, str]) -> Iterator[tuple[str, object]]:
    for path, own in names.items():
        table: object = config
        for part in filter(None, path.split(".")):
            table = table.get(part) if isinstance(table, dict) else None
        for key in own.split():
            if isinstance(table, dict) and table.get(key, AUTO) != AUTO:
                yield f"{path}.{key}".lstrip("."), table[key]


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _refusal(name: str, value: object, kind: str) -> SetupError:
    return SetupError(f'{name} is {shown(value)}; give "auto" or {kind}, without quotes or a unit')
