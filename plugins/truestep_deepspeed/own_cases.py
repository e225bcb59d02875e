"""The cases that only DeepSpeed has: further loops, starts, precisions and schedulers."""

from __future__ import annotations

from truestep import RunSpec

_PLAIN = RunSpec("gpt", accumulation=3)
_REPEATED, _SUMMED, _RETAINED = (
    _PLAIN.with_variant("loop", loop) for loop in ("repeated", "summed", "retained")
)
_AUTOCAST = _PLAIN.replace(precision="bf16").with_variant("mixed_precision", "torch_autocast")
_SCHEDULED = tuple(
    RunSpec("probe", optimizer="adamw", groups=True).with_variant("scheduler", name)
    for name in ("WarmupLR", "WarmupDecayLR", "OneCycle", "LRRangeTest")
)
_PARTITIONED = RunSpec("bert", recompute=True).with_variant("activations", "partitioned")

QUICK = {
    "zero1": _SCHEDULED,
    "zero2": (_REPEATED,),
    "zero3": (_AUTOCAST.with_variant("start", "zero_init"),),
}
FULL = {
    "zero0": (_REPEATED, _SUMMED, _RETAINED, _AUTOCAST, *_SCHEDULED),
    "zero1": (_REPEATED, _SUMMED, _RETAINED, _AUTOCAST, _PARTITIONED),
    "zero2": (_SUMMED, _RETAINED, _AUTOCAST),
    "zero3": (_REPEATED, _SUMMED, _PLAIN.with_variant("start", "zero_init")),
    "offload": (_REPEATED, _SUMMED, _AUTOCAST),
}
