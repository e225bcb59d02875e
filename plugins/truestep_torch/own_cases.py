"""The cases that only torch has, by configuration. It needs no torch."""

from __future__ import annotations

from truestep import RunSpec

_MUON = RunSpec("gpt", optimizer="muon", schedule="cosine", groups=True)
_ADAFACTOR = RunSpec("gpt", optimizer="adafactor", groups=True)
# At a rate that moves a 16-bit weight.
_KERNELS = tuple(
    RunSpec("probe", optimizer=name, lr=0.1, groups=True).with_variant("update", kernel)
    for name in ("momentum", "adamw")
    for kernel in ("foreach", "fused")
)
_IN_BF16 = tuple(
    spec.replace(precision="bf16").with_variant("weights", "bf16") for spec in _KERNELS
)
_SPLIT_LOSS = RunSpec("gpt_log_softmax").with_variant("loss", "parallel")
# These hold the defaults that torch documents, and the trainer passes none of them on.
_DEFAULTS = RunSpec("probe", lr=1e-3).with_variant("settings", "default")
_BARE_ADAMW = _DEFAULTS.replace(optimizer="adamw", betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2)
_BARE = (
    # The decay is that of its documented signature. The text beneath that says 1e-2.
    _DEFAULTS.replace(optimizer="adafactor", lr=1e-2, weight_decay=0.0),
    _DEFAULTS.replace(optimizer="muon", workload="gpt", momentum=0.95, weight_decay=0.1),
    _BARE_ADAMW.with_variant("update", "fused"),
)
_LINEAR, *_SCHEDULED = (
    RunSpec("probe", groups=True).with_variant("scheduler", name)
    for name in (
        *("LinearLR", "ConstantLR", "PolynomialLR", "StepLR"),
        *("CosineAnnealingLR", "CosineAnnealingWarmRestarts"),
    )
)

QUICK = {
    "eager": (_MUON, _ADAFACTOR, *_KERNELS, *_IN_BF16, _BARE_ADAMW, _LINEAR),
    "compile": (RunSpec("kernel_edges"),),
    "fsdp2": (_MUON, *_KERNELS),
    "tensor_parallel": (_SPLIT_LOSS,),
}
FULL = {
    "eager": (
        *(_MUON.replace(workload="awkward"), _ADAFACTOR.replace(workload="awkward")),
        *(*_BARE, *_SCHEDULED),
    ),
    "fsdp2": (_BARE_ADAMW,),
}


def optimizers_of(config: str) -> tuple[str, ...]:
    """The features that its cases need."""
    return tuple(dict.fromkeys(filter(None, (s.algorithm.feature for s in QUICK.get(config, ())))))
