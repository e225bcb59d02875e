"""The arithmetic that a config asks of DeepSpeed.

It is worked out before there is an engine, so that nothing the engine does can excuse itself.
"""

from __future__ import annotations

from typing import Any

from truestep import Numerics
from truestep_deepspeed import schedules
from truestep_deepspeed.settings import autocasts

_SPELLINGS = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}


def declare(config: Any, precision: str, is_pipeline: bool) -> Numerics:
    types, scheduler = config.get("data_types") or {}, config.get("scheduler")
    is_muon = (config.get("optimizer") or {}).get("type") == "Muon"
    storage = "fp32" if autocasts(config) else precision
    # DeepSpeed casts nothing in an fp32 model.
    buffers = types.get("buffer_dtype") if storage != "fp32" else None
    return Numerics(
        storage=storage,
        buffers=_named(buffers, "fp32"),
        compute=precision,
        autocast=autocasts(config),
        accumulation=_named(types.get("grad_accum_dtype"), storage),
        reduction=_named(config.get("communication_data_type"), precision),
        buffers_per_replica=not is_pipeline,
        gradients_clipped=True,
        unused_get_zeros=True,
        rate_factors=scheduler and schedules.rate_factors(scheduler),
        betas=scheduler and schedules.betas(scheduler),
        muon_skips=("embed", "lm_head") * is_muon,
        muon_as_published=is_muon,
    )


def _named(setting: str | None, default: str) -> str:
    name = (setting or default).lower().replace("torch.", "")
    return _SPELLINGS.get(name, name)
