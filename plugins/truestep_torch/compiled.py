"""torch.compile on the whole model, with evidence of what the compiled graphs did."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.callback import callback_handler
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.fx.experimental import _config as shapes

from truestep import Context, RunSpec, SetupError
from truestep_torch.compilers import COMPILERS, default_compiler
from truestep_torch.strategy import Eager

_MEMORY_BUDGET = 0.0
_MOST_GRAPHS = 4096
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


@dataclass
class _Graph:
    recomputed_products: int = 0


class _Compiler:
    """A backend for torch.compile that hands each graph to one of torch's own, and watches it."""

    def __init__(self, name: str, memory_budget: float) -> None:
        self.name, self.memory_budget = name, memory_budget
        self.ran: list[_Graph] = []

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = _Graph()
        with torch._functorch.config.patch(
            activation_memory_budget=self.memory_budget,
            # A graph from this cache would not be shown to `inspect`.
            enable_autograd_cache=False,
        ):
            compiled = self._compile(module, inputs, graph)

        def run(*arguments: Any) -> Any:
            self.ran.append(graph)
            return compiled(*arguments)

        return run

    def _compile(self, module: GraphModule, inputs: Sequence[Any], graph: _Graph) -> Any:
        if self.name not in COMPILERS:
            # What it makes of them cannot be seen, so count the blocks that it is to recompute.
            blocks = (node for node in module.graph.nodes if "checkpoint" in str(node.target))
            graph.recomputed_products = sum(1 for _ in blocks)
            return Compiled.find_backend(self.name)(module, inputs)
        from torch._inductor import compile_fx, decomposition

        def inspect(backward: GraphModule) -> None:
            # The partitioner repeats cheap operations unasked, but no matrix product.
            graph.recomputed_products = sum(
                node.meta.get("partitioner_tag") == "is_forward"
                and getattr(node.target, "_opname", "") in _PRODUCTS
                for node in backward.graph.nodes
            )

        def inductor(part: GraphModule, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("is_backward"):
                inspect(part)
            return compile_fx.compile_fx_inner(part, *args, **kwargs)

        def interpret_backward(part: GraphModule, _: Any) -> Any:
            inspect(part)
            return make_boxed_func(part.forward)

        if self.name == "inductor":
            return compile_fx.compile_fx(module, inputs, inner_compile=inductor)
        return aot_autograd(
            fw_compiler=lambda part, _: make_boxed_func(part.forward),
            bw_compiler=interpret_backward,
            decompositions=decomposition.select_decomp_table(),
            partition_fn=functools.partial(
                min_cut_rematerialization_partition, compiler="inductor"
            ),
        )(module, inputs)


# Dynamo reuses a graph only for the same backend object, and does not look at the budget.
_compiler = functools.lru_cache(maxsize=None)(_Compiler)


def _with_every_size_symbolic(function: Any) -> Any:
    """Those of weights too. Equal sizes get a symbol each, or one call's guard would fix all."""
    of_weights = torch._dynamo.config.patch(
        force_parameter_static_shapes=False,
        force_nn_module_property_static_shapes=False,
        specialize_float=True,
    )

    def run(*arguments: Any) -> Any:
        with of_weights, shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return function(*arguments)

    return run


class Compiled(Eager):
    @staticmethod
    def find_backend(name: str) -> Any:
        if name not in (known := torch._dynamo.list_backends(exclude_tags=())):
            raise SetupError(
                f"torch.compile has no backend {name!r}; give --target-option import=MODULE for "
                f"the module that registers it, or choose from {', '.join(known)}"
            )
        return torch._dynamo.lookup_backend(name)

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context, device: torch.device):
        super().__init__(model, spec, context, device)
        # Each built model has a subclass of its own, for which dynamo would compile all over again.
        model.forward, model.__class__ = model.forward, type(model).__mro__[1]
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(context.cache / "inductor")
        # A warm worker meets many graphs, and past its limit dynamo would quietly run eagerly.
        settings: Any = torch._dynamo.config
        settings.recompile_limit = settings.accumulated_recompile_limit = _MOST_GRAPHS
        settings.fail_on_recompile_limit_hit = True
        has_budget = spec.variant("checkpointing") == "memory_budget"
        settings.suppress_errors = False
        name = context.options.get("compiler") or default_compiler(spec.workload)
        self.compiler = _compiler(name, _MEMORY_BUDGET if has_budget else 1)
        self.repeat_with = f"torch.compile:{name}"
        sizes = spec.variant("sizes")  # only the check of compiled operators has it
        # Sizes that change become symbolic, as in a user's job. Which do depends on all that
        # dynamo has seen, so such a run starts afresh, and the others keep their sizes fixed.
        is_ragged = not sizes and context.workload.shapes() > 1 and not spec.one_shape
        if is_ragged or spec.variant("rebuilt"):
            torch._dynamo.reset()
        loss = torch.compile(
            context.workload.loss,
            backend=self.compiler,
            dynamic=None if is_ragged else sizes == "symbolic",
            fullgraph=bool(sizes),
        )
        if sizes == "symbolic":
            loss = _with_every_size_symbolic(loss)
        context.workload.loss = loss  # type: ignore[method-assign]
        self.passes: list[list[_Graph]] = []
        self.compiling = contextlib.ExitStack()
        callback_handler.register_start_callback(self._compile_starts)
        callback_handler.register_end_callback(self._compile_ends)

    def _compile_starts(self, *_: object) -> None:
        self.compiling.enter_context(self.context.compiling())

    def _compile_ends(self, *_: object) -> None:
        self.compiling.close()

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        self.compiler.ran = []
        self.passes.append(self.compiler.ran)
        return super().forward(inputs)

    def activity(self) -> Mapping[str, int]:
        products = [graph.recomputed_products for graphs in self.passes for graph in graphs]
        return {
            "compilation of every pass": len(self.passes) if all(self.passes) else 0,
            "recompute": sum(products),
        }

    def close(self) -> None:
        callback_handler.remove_start_callback(self._compile_starts)
        callback_handler.remove_end_callback(self._compile_ends)
