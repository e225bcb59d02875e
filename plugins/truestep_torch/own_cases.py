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

QUICK = {
    "eager": (_MUON, _ADAFACTOR, *_KERNELS, *_IN_BF16),
    "compile": (RunSpec("kernel_edges"),),
    "fsdp2": (_MUON, *_KERNELS),
    "tensor_parallel": (_SPLIT_LOSS,),
}
FULL = {"eager": (_MUON.replace(workload="awkward"), _ADAFACTOR.replace(workload="awkward"))}


def optimizers_of(config: str) -> tuple[str, ...]:
    """The features that its cases need."""
    return tuple(dict.fromkeys(filter(None, (s.algorithm.feature for s in QUICK.get(config, ())))))
