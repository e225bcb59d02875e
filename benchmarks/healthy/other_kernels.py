"""A healthy target that computes otherwise than the reference does, for false_alarms.py."""

import dataclasses

from truestep import Target, WorkloadInfo, hookimpl
from truestep_torch.plugin import EAGER

VARIANTS = {
    "types": ("autocast", "narrow", "tf32"),
    "threads": ("1", "2"),
    "error": ("0",),
}


def refuse(spec):
    types = spec.variant("types")
    if (types == "tf32") != (spec.precision == "fp32") and types:
        return "TF32 is for fp32, and narrow weights for 16 bits"
    return (
        "narrow weights have no masters" if (types, spec.precision) == ("narrow", "fp16") else None
    )


@hookimpl
def truestep_targets():
    config = dataclasses.replace(EAGER, variants=VARIANTS, refuse=refuse)
    return [Target("other_kernels", __doc__, "other_trainer:OtherKernels", (config,))]


@hookimpl
def truestep_workloads():
    return [
        WorkloadInfo("resnet", "ReLU and max pooling", "other_trainer:ResNet", traits=("buffers",))
    ]
