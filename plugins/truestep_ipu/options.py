"""PopTorch's options and optimizer for a spec."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

import truestep
from truestep import Context, RunSpec


def common_options(poptorch: Any, backend: str, spec: RunSpec, context: Context) -> Any:
    options = poptorch.Options()
    options.useIpuModel(backend == "ipu_model")
    if context.profile:
        options.enableProfiling(str(context.profile))
    options.replicationFactor(spec.replicas)
    options.autoRoundNumIPUs(True)
    # Every micro-batch's loss and gradient come back, and are summed on the host in float32.
    options.outputMode(poptorch.OutputMode.All)
    options.Precision.setPartialsType(torch.float32)
    options.broadcastBuffers(False)
    if context.config == "pipelined":
        options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    return options


def training_options(poptorch: Any, backend: str, spec: RunSpec, context: Context) -> Any:
    options = common_options(poptorch, backend, spec, context)
    options.deviceIterations(spec.device_iterations)
    options.Training.gradientAccumulation(spec.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Precision.enableStochasticRounding(spec.variant("rounding") == "stochastic")
    options.randomSeed(context.seed)
    if context.config == "pipelined" and not spec.recompute:
        options._Popart.set("autoRecomputation", 0)  # a pipeline recomputes unless told not to
    return options


def build_optimizer(poptorch: Any, model: nn.Module, spec: RunSpec) -> Any:
    """Whatever is not passed here is compiled in as a constant, so the rate always is."""
    groups = truestep.parameter_groups(model, spec)
    optim, decay = poptorch.optim, spec.weight_decay
    if spec.variant("settings") == "default":
        bare = {"sgd": partial(optim.SGD, lr=spec.rate), "adamw": optim.AdamW, "lamb": optim.LAMB}
        return spec.algorithm.pick(bare)([w for group in groups for w in group["params"]])
    adam: dict[str, Any] = {"betas": spec.betas, "eps": spec.eps, "weight_decay": decay}
    if spec.precision == "fp16" and spec.accumulation == 1:
        # Nothing accumulates, but only this has PopART widen the gradient before it unscales it.
        adam["accum_type"] = torch.float16
    builders = {
        "sgd": optim.SGD,
        "momentum": partial(optim.SGD, momentum=spec.momentum, weight_decay=decay),
        "adamw": partial(optim.AdamW, max_grad_norm=spec.clip, **adam),
        "lamb": partial(optim.LAMB, **adam),
    }
    build = spec.algorithm.pick(builders)
    optimizer = build(groups, lr=spec.rate, loss_scaling=spec.first_loss_scale)
    if spec.optimizer == "momentum":
        optimizer.variable_attrs.markAsConstant("momentum")  # a variable has the weight's type
    return optimizer
