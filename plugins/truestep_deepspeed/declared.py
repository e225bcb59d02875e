"""The arithmetic that a config asks of DeepSpeed.

It is worked out before there is an engine, so that nothing the engine does can excuse itself.
"""

from __future__ import annotations

from typing import Any

from truestep import Numerics
from truestep_deepspeed import schedules

_SPELLINGS = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}


def declare(config: Any, precision: str, is_pipeline: bool) -> Numerics:
    types, scheduler = config.get("data_types") or {}, config.get("scheduler")
    # DeepSpeed casts nothing in an fp32 model.
    buffers = types.get("buffer_dtype") if precision != "fp32" else None
    return Numerics(
        storage=precision,
        buffers=_named(buffers, "fp32"),
        compute=precision,
        accumulation=_named(types.get("grad_accum_dtype"), precision),
        reduction=_named(config.get("communication_data_type"), precision),
        buffers_per_replica=not is_pipeline,
        gradients_clipped=True,
        unused_get_zeros=True,
        rate_factors=scheduler and schedules.rate_factors(scheduler),
    )


def _named(setting: str | None, default: str) -> str:
    name = (setting or default).lower().replace("torch.", "")
    return _SPELLINGS.get(name, name)
