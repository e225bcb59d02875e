"""The cases that only DeepSpeed has: further loops, starts, precisions, schedulers and defaults."""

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
# These hold the defaults that DeepSpeed documents, and its config is given none of them.
_DEFAULTS = RunSpec("probe", optimizer="adamw", lr=1e-3).with_variant("settings", "default")
_BARE_WARMUP, *_BARE_SCHEDULED = (
    _DEFAULTS.replace(groups=groups, **more).with_variant("scheduler", name)
    for name, groups, more in (
        ("WarmupLR", True, {}),  # each group rises to its own rate
        ("WarmupCosineLR", True, {"total_steps": 4}),
        ("WarmupDecayLR", False, {"total_steps": 2000}),
        ("OneCycle", True, {}),
        ("LRRangeTest", False, {}),
    )
)
_BARE_ADAM = _DEFAULTS.replace(betas=(0.9, 0.999), eps=1e-8)
_TORCHS_ADAM = _BARE_ADAM.with_variant("optimizer", "torch_adam")
_OWN_ADAM = _BARE_ADAM.with_variant("optimizer", "deepspeed")

QUICK = {
    "zero1": (*_SCHEDULED, _BARE_WARMUP, *_BARE_SCHEDULED, _TORCHS_ADAM),
    "zero2": (_REPEATED,),
    "zero3": (_AUTOCAST.with_variant("start", "zero_init"),),
}
FULL = {
    "zero0": (_REPEATED, _SUMMED, _RETAINED, _AUTOCAST, *_SCHEDULED, _BARE_WARMUP, _OWN_ADAM),
    "zero1": (_REPEATED, _SUMMED, _RETAINED, _AUTOCAST, _PARTITIONED),
    "zero2": (_SUMMED, _RETAINED, _AUTOCAST, _OWN_ADAM.replace(weight_decay=0.0)),
    "zero3": (_REPEATED, _SUMMED, _PLAIN.with_variant("start", "zero_init"), _BARE_WARMUP),
    "offload": (_REPEATED, _SUMMED, _AUTOCAST),
}
