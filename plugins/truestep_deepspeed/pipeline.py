"""A workload's stages as a `PipelineModule`, one pipeline stage to a rank."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

from torch import Tensor, nn

from truestep import Batch, Context, RunSpec, Unsupported
from truestep_deepspeed.loops import checkpoint_function


class Layer(nn.Module):
    def __init__(self, module: nn.Module, run: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.module = module
        self.run = functools.partial(run)  # not a second submodule

    def forward(self, value: Any) -> Tensor:
        return self.run(value)


class RecomputedLayer(Layer):
    """DeepSpeed chooses the layers to recompute by the name of their class."""


class Pipeline:
    def __init__(self, deepspeed: Any, model: nn.Module, spec: RunSpec, context: Context) -> None:
        stages, loss = context.workload.stages(model)
        if context.ranks > len(stages):
            raise Unsupported(f"{len(stages)} layers do not fill a pipeline of {context.ranks}")
        names, layout = list(context.example.inputs), context.workload.layout
        layers = []
        for index, stage in enumerate(stages):
            module = model.get_submodule(stage.module)
            run = stage.run or module
            if index == 0:
                run = functools.partial(_with_names, run, names)
            layer = (RecomputedLayer if stage.module in layout.blocks else Layer)(module, run)
            if layout.head and stage.module == layout.embedding:
                tied = layer
                layer = _tied_spec(deepspeed, tied, None)
            elif stage.module == layout.head:
                # Both ends use the one parameter, whose gradient DeepSpeed reduces between them.
                layer = _tied_spec(deepspeed, tied, functools.partial(_ignoring_module, run))
            layers.append(layer)
        self.module = deepspeed.PipelineModule(
            layers,
            num_stages=context.ranks,
            loss_fn=lambda output, inputs: loss(output, dict(zip(names, inputs))),
            partition_method="uniform",
            activation_checkpoint_interval=int(spec.recompute),
            activation_checkpoint_func=checkpoint_function(deepspeed, spec),
            checkpointable_layers=[RecomputedLayer.__name__],
        )

    def step(self, engine: Any, batch: Batch) -> float:
        return float(engine.train_batch(_rows(batch)))

    def evaluate(self, engine: Any, batch: Batch) -> float:
        return float(engine.eval_batch(_rows(batch)))


def _tied_spec(deepspeed: Any, module: nn.Module, forward: Callable[..., Tensor] | None) -> Any:
    """DeepSpeed saves a tied layer only where it has no `forward` of its own."""

    class Existing(nn.Module):
        """A layer spec wants a class to build."""

        def __new__(cls) -> Any:
            return module

    return deepspeed.pipe.TiedLayerSpec(
        "embedding", Existing, forward_fn=forward, tied_weight_attr=["module.weight"]
    )


def _with_names(run: Callable[[Any], Tensor], names: list[str], inputs: Any) -> Tensor:
    return run(dict(zip(names, inputs)))


def _ignoring_module(run: Callable[[Any], Tensor], module: nn.Module, value: Any) -> Tensor:
    return run(value)


def _rows(batch: Batch) -> Iterator[tuple[tuple[Tensor, ...], ...]]:
    """The first stage and the loss both get all of the inputs."""
    return iter([(tuple(inputs.values()),) * 2 for inputs in batch.micro_batches()])
