"""The configurations that split one replica over several ranks. It needs no torch."""

from __future__ import annotations

import dataclasses

from truestep import Config, RunSpec

_FROM_TORCH = (
    *("schedule", "groups", "accumulation", "recompute"),
    *("gradients", "optimizer_state", "resharding"),
)
_FROM_PLUGIN = ("clipping", "checkpoint_listing", "never_overwrites")
_WITH_SEQUENCES = ("gpt", "gpt_log_softmax", "bert", "gpt2")
_WITHOUT_A_PLAIN_HEAD = ("bert", "gpt2", "gpt_unit", "awkward", "branching")


def _refuse_in_tensor_parallel(spec: RunSpec) -> str | None:
    if spec.workload in ("probe", "dropout_probe"):
        return "it has no plain linear layer to split"
    if spec.variant("norms") and spec.workload not in _WITH_SEQUENCES:
        return "sequence parallelism needs a workload whose norms are known to see sequences"
    if spec.variant("loss") and spec.workload in _WITHOUT_A_PLAIN_HEAD:
        return "loss parallelism needs a workload whose last layer gives the logits"
    is_narrow_twice = spec.variant("matmul") and spec.precision != "fp32"
    return "TF32 is a way to multiply in fp32" if is_narrow_twice else None


def _refuse_in_pipeline(spec: RunSpec) -> str | None:
    if spec.variant("calls") and spec.accumulation % 2:
        return "two calls need an even number of micro-batches"
    return None


TENSOR_PARALLEL = Config(
    "tensor_parallel",
    "each linear layer split over the ranks, with DTensor",
    # Dropout is left out: DTensor keeps the ranks' random streams in step only on some devices.
    from_stack=(*_FROM_TORCH, "bf16", "branching", "evaluation", "export"),
    from_plugin=(*_FROM_PLUGIN, "token_weighting"),
    variants={"norms": ("whole", "sequence"), "loss": ("whole", "parallel")},
    refuse=_refuse_in_tensor_parallel,
    distributed=True,
    spare_workload="gpt",
)
FSDP2_TENSOR_PARALLEL = dataclasses.replace(
    TENSOR_PARALLEL,
    name="fsdp2_tensor_parallel",
    summary="FSDP2 over the replicas, each of which is split over two ranks",
    replicated=True,
    mesh={"tensor": 2},
)
PIPELINE = Config(
    "pipeline",
    "torch.distributed.pipelining, with one stage to a rank",
    from_stack=(*_FROM_TORCH, "dropout"),
    from_plugin=(*_FROM_PLUGIN, "evaluation"),
    variants={"pipeline": ("gpipe", "1f1b"), "calls": ("one", "two", "two_scaled")},
    refuse=_refuse_in_pipeline,
    distributed=True,
    min_accumulation=4,
    most_ranks=4,
    spare_workload="gpt",
    workload_traits=("stages",),
)
