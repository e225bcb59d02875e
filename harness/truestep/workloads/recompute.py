"""Making a model recompute its blocks in the backward pass, and seeing that it does."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Sequence

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from truestep.workloads.base import Layout

_SWITCHES = (
    *("activation_checkpointing_enable", "gradient_checkpointing_enable"),  # transformers
    *("enable_gradient_checkpointing", "set_grad_checkpointing"),  # diffusers; timm
)
_FIRST_LAYERS = (nn.Embedding, nn.modules.conv._ConvNd)


def recompute_blocks(
    model: nn.Module,
    layout: Layout,
    reentrant: bool = False,
    checkpoint: Callable[..., Any] | None = None,
) -> None:
    """Use the model's own switch where it has one, and wrap the `forward` of the other blocks.

    `checkpoint(function, *tensors)` is a stack's own, in place of torch's. It is given only
    tensors, and gets a tuple of tensors back.
    """
    switched = [name for name in layout.switches if _switch_on(model, name, reentrant)]
    if checkpoint is None and reentrant:
        checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    for name in layout.blocks:
        if is_inside(name, switched):
            continue
        block = model.get_submodule(name)
        if checkpoint is None:
            block.forward = functools.partial(_by_torch, block.forward)
        else:
            needs_input = reentrant and any(p.requires_grad for p in block.parameters())
            block.forward = functools.partial(_on_tensors, checkpoint, needs_input, block.forward)


def is_inside(name: str, owners: Sequence[str]) -> bool:
    return any(not owner or f"{name}.".startswith(f"{owner}.") for owner in owners)


def switches(model: nn.Module) -> tuple[str, ...]:
    """The outermost modules that have a switch for recompute."""
    found: list[str] = []
    for name, module in model.named_modules():
        if _switch_of(module) and not is_inside(name, found):
            found.append(name)
    return tuple(found)


def _switch_of(module: nn.Module) -> Any:
    # By its class, since a wrapper such as PEFT's passes unknown attributes on.
    name = next((name for name in _SWITCHES if hasattr(type(module), name)), None)
    return (
        name and getattr(module, "supports_gradient_checkpointing", True) and getattr(module, name)
    )


def way_argument(module: nn.Module) -> str | None:
    """The argument by which its switch is told whether to be reentrant."""
    names = inspect.signature(_switch_of(module)).parameters
    return next((name for name in names if name.endswith("checkpointing_kwargs")), None)


def _switch_on(model: nn.Module, name: str, reentrant: bool) -> bool:
    """False if the switch cannot be asked for that way."""
    module = model.get_submodule(name)
    argument = way_argument(module)
    if reentrant and not argument:
        return False
    _switch_of(module)(**({argument: {"use_reentrant": reentrant}} if argument else {}))
    for layer in module.modules() if reentrant or not argument else ():
        # As the libraries tell their users: a reentrant block needs an input with a gradient.
        if isinstance(layer, _FIRST_LAYERS) and not layer.weight.requires_grad:
            layer.register_forward_hook(_with_gradient)
    return True


def _with_gradient(layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and torch.is_grad_enabled() and not output.requires_grad:
        return output.requires_grad_().clone()  # a leaf could not be changed in place
    return None


def _by_torch(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(forward, **kwargs)
    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)


def _on_tensors(
    checkpoint: Callable[..., Any],
    needs_input: bool,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A reentrant checkpoint follows only the tensors that it is handed and given back as such."""
    given, pack = _unpacked((args, kwargs))
    packers = []

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        own_args, own_kwargs = pack(tensors[: len(given)])
        outputs, packer = _unpacked(forward(*own_args, **own_kwargs))
        packers.append(packer)
        return outputs

    # After frozen embeddings no input has a gradient, and the block's weights would get none.
    is_cut_off = needs_input and not any(tensor.requires_grad for tensor in given)
    outputs = checkpoint(run, *given, *[torch.zeros(0, requires_grad=True)] * is_cut_off)
    return packers[0]((outputs,) if isinstance(outputs, Tensor) else outputs)


def _unpacked(value: Any) -> tuple[tuple[Tensor, ...], Callable[[Sequence[Tensor]], Any]]:
    """The tensors in nested tuples, lists and dicts, and what puts others in their places."""
    leaves, structure = tree_flatten(value)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def pack(tensors: Sequence[Tensor]) -> Any:
        placed = dict(zip(places, tensors))
        return tree_unflatten([placed.get(n, leaf) for n, leaf in enumerate(others)], structure)

    return tuple(leaves[place] for place in places), pack


def watch_recompute(model: nn.Module, blocks: Sequence[str]) -> set[str]:
    """From now on, collects the blocks whose layers run again during a backward pass."""
    recomputed: set[str] = set()

    def watch(name: str) -> None:
        def note(layer: nn.Module, inputs: Any) -> None:
            if torch._C._current_graph_task_id() != -1:
                recomputed.add(name)

        # Not the block alone: its hooks lie outside a checkpoint around its `forward`.
        for layer in model.get_submodule(name).modules():
            if list(layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(note)

    for name in blocks:
        watch(name)
    return recomputed
