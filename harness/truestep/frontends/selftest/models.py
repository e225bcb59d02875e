"""Faults of a stack's kernels and transfers, planted in the model before the stack gets it."""

from __future__ import annotations

from types import MethodType
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.frontends.selftest.planted import Planted, no_place
from truestep.spec import RunSpec
from truestep.trainer import Context, Trainer


def _give_forward(module: Any, forward: Callable[..., Tensor]) -> None:
    """Give a module `forward` as a method, so that it follows when a stack copies the model."""
    module.forward = MethodType(forward, module)


def _gradient_times(tensor: Tensor, factor: float) -> Tensor:
    return tensor.detach() + (tensor - tensor.detach()) * factor


def _change_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook, prepend=True)  # before any that reads the output


class Altered(Planted):
    """A trainer whose model is altered by the method that the fault names."""

    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        self.layout = context.workload.layout
        self.blocks = [model.get_submodule(name) for name in self.layout.blocks]
        getattr(self, self.setting)()
        # A graph of its own, for a plugin that keeps compiled steps by their spec.
        inner = self.real(model, spec.with_variant("planted", self.setting), context)
        numerics = inner.numerics
        meant = {"touch_unused": numerics.unused_get_zeros, "approximate_gelu": numerics.tanh_gelu}
        if meant.get(self.setting):
            inner.close()
            raise no_place("the target declares that it does so")
        return inner

    def _layers(self, kind: Any) -> list[Any]:
        return [module for module in self.model.modules() if isinstance(module, kind)]

    def halve_block_gradient(self) -> None:
        for block in self.blocks[-2:-1]:
            _change_output(block, lambda output: _gradient_times(output, 0.5))

    def forget_first_use(self) -> None:
        def forward(block: Any, hidden: Tensor) -> Tensor:
            first = F.linear(hidden, block.reused.weight.detach(), block.reused.bias.detach())
            return torch.add(hidden, block.reused(F.silu(first)))

        _give_forward(self.blocks[-1], forward)

    def untie(self) -> None:
        head: Any = self.model.get_submodule(self.layout.head or "")
        head.weight = nn.Parameter(head.weight.detach().clone())

    def detach_head(self) -> None:
        def forward(head: Any, hidden: Tensor) -> Tensor:
            return F.linear(hidden, _gradient_times(head.weight, 0), head.bias)

        _give_forward(self.model.get_submodule(self.layout.head or ""), forward)

    def redraw_dropout(self) -> None:
        if self.real.counts_recompute(self.context.config):
            raise no_place("the stack recomputes inside a compiled graph")

        def draw(module: nn.Module, inputs: Any) -> None:
            if torch._C._current_graph_task_id() != -1:
                torch.rand(1, device=inputs[0].device)

        for layer in self._layers(nn.Dropout):
            layer.register_forward_pre_hook(draw)

    def drop_nothing(self) -> None:
        for layer in self._layers(nn.Dropout):
            layer.p = 0.0

    def normalise_twice(self) -> None:
        for layer in self._layers(nn.modules.batchnorm._BatchNorm):

            def twice(hidden: Tensor, once: Any = layer.forward) -> Any:
                return once(hidden) * 0.5 + once(hidden) * 0.5

            layer.forward = twice

    def detach_first_block(self) -> None:
        for block in self.blocks[:1]:
            block.register_forward_hook(_as_a_constant_change)

    def forget_padding_row(self) -> None:
        for table in self._layers(nn.Embedding):
            table.padding_idx = None

    def freeze_a_matrix(self) -> None:
        self.model.get_parameter(self.layout.maskable[0]).requires_grad_(False)

    def touch_unused(self) -> None:
        stem: Any = self.model.get_submodule("stem")
        _change_output(stem, lambda output: output + 0 * stem.unused(output).sum())

    def round_buffers(self) -> None:
        for buffer in self.model.buffers():
            if buffer.is_floating_point():
                buffer.copy_(buffer.bfloat16())

    def round_weights(self) -> None:
        for parameter in self.model.parameters():
            parameter.data.copy_(parameter.data.half())

    def ignore_strides(self) -> None:
        for parameter in self.model.parameters():
            in_memory = parameter.data.as_strided((parameter.numel(),), (1,))
            parameter.data = in_memory.view(parameter.shape)

    def round_block_output(self) -> None:
        def rounded(output: Tensor) -> Tensor:
            # By Veltkamp's splitting, for a device that has no bf16.
            spread = output.detach() * (2.0**16 + 1)
            return output + (spread - (spread - output.detach()) - output.detach())

        for block in self.blocks[:1]:
            _change_output(block, rounded)

    def widen_norm_eps(self) -> None:
        self._layers(nn.LayerNorm)[1].eps = 1e-3

    def approximate_gelu(self) -> None:
        for layer in self._layers(nn.Module):
            if type(layer).__name__ == "GELUActivation":
                _give_forward(layer, lambda _, hidden: F.gelu(hidden, approximate="tanh"))

    def fuse_without_bias(self) -> None:
        """As a compiler does, it fuses only where nothing else reads the product."""

        def forward(layer: Any, hidden: Tensor) -> Tensor:
            return F.linear(hidden, layer.weight, layer.bias - layer.bias.detach())

        for layer in (block.get_submodule("up") for block in self.blocks):
            if not layer._forward_hooks:
                _give_forward(layer, forward)

    def ignore_eval(self) -> None:
        for module in self.model.modules():
            module.train = lambda mode=True, module=module: module  # type: ignore[method-assign, misc]


def _as_a_constant_change(block: nn.Module, inputs: Any, output: Any) -> Any:
    """A hook that has the gradient pass a block by, as it does one that ran without autograd."""
    hidden = output[0] if isinstance(output, tuple) else output
    passed = _gradient_times(hidden, 0) + (inputs[0] - inputs[0].detach())
    return (passed, *output[1:]) if isinstance(output, tuple) else passed
