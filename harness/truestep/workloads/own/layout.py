"""Which of a user's modules to recompute, place, split and mask, from a few passes of the model."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

from torch import nn

from truestep.workloads.base import Layout
from truestep.workloads.own.trials import Size
from truestep.workloads.recompute import is_inside

_DENSE = 0.8


def find_layout(model: nn.Module, calls: list[str], passes: Sequence[Mapping[str, Size]]) -> Layout:
    """`calls` are the modules in the order of one pass; `passes` have the gradients of several."""
    counts = collections.Counter(calls)
    blocks = [name for name in _repeated(model, "") if counts[name]] or _looped(model, counts)
    blocks.sort(key=calls.index)
    inside = tuple(f"{block}." for block in blocks)
    later = calls[calls.index(blocks[-1]) + 1 :] if blocks else []
    owners = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter].append(name.rpartition(".")[0])
    live = _live(passes)
    # Pruning works through a hook, so the owner itself must be called.
    matrices = [
        name
        for name in live
        if (parameter := model.get_parameter(name)).ndim > 1
        and parameter.numel() >= 16
        and len(owners[parameter]) == counts[owners[parameter][0]] == 1
        and not isinstance(model.get_submodule(owners[parameter][0]), nn.Embedding)
    ]
    matrices = [name for name in matrices if live[name] > _DENSE] or matrices
    # Where the data chooses the path, a block that these batches used may rest in another.
    branches = len({frozenset(gradients) for gradients in passes}) > 1
    matrices = [name for name in matrices if name.startswith(inside) != branches] or matrices
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    embedding, head = _embedding(model, owners, counts)
    return Layout(
        blocks=tuple(blocks),
        after_blocks=next((name for name in later if not name.startswith(inside)), None),
        embedding=embedding,
        head=head,
        maskable=tuple(dict.fromkeys(matrices[:1] + matrices[-1:])),
        reused=any(counts[name] > 1 for name in blocks),
        unused=any(set(gradients) != trainable for gradients in passes),
    )


def _live(passes: Sequence[Mapping[str, Size]]) -> dict[str, float]:
    """Behind a mask, zeros prove something only where gradients come at every step.

    LoRA's first matrix starts without any, and an expert may be given no token.
    """
    least = {
        name: min(gradients[name].density if name in gradients else 0 for gradients in passes)
        for name in passes[0]
        if "experts" not in name.split(".")
    }
    return {name: density for name, density in least.items() if density}


def _repeated(module: nn.Module, prefix: str) -> list[str]:
    """The outermost siblings that are of one kind and have layers of their own."""
    children = {prefix + name: child for name, child in module.named_children()}
    composite = {name: type(child) for name, child in children.items() if _has_layers(child)}
    kinds = collections.Counter(composite.values())
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    # transformers marks its blocks, of which a hybrid model has several kinds.
    alike = [
        n for n, k in composite.items() if kinds[k] > 1 or hasattr(k, "gradient_checkpointing")
    ]
    if is_list and alike:
        return alike
    return [found for name in composite for found in _repeated(children[name], f"{name}.")]


def _looped(model: nn.Module, counts: Mapping[str, int]) -> list[str]:
    """The outermost modules that have layers and are called again and again, as ALBERT's is."""
    found: list[str] = []
    for name, module in model.named_modules():
        if counts[name] > 1 and _has_layers(module) and not is_inside(name, found):
            found.append(name)
    return found


def _has_layers(module: nn.Module) -> bool:
    return any(True for layer in module.children() for _ in layer.parameters())


def _embedding(
    model: nn.Module, owners: Mapping[Any, list[str]], counts: Mapping[str, int]
) -> tuple[str | None, str | None]:
    """The largest plain embedding, if it can be halved, and the linear layer tied to it."""
    tables = [module for module in model.modules() if type(module) is nn.Embedding]
    table = max(tables, key=lambda module: module.num_embeddings, default=None)
    if table is None or table.num_embeddings % 2 or table.weight not in owners:
        return None, None
    first, *tied = owners[table.weight]
    is_plain = all(type(model.get_submodule(name)) is nn.Linear for name in tied)
    if model.get_submodule(first) is not table or counts[first] != 1 or tied[1:] or not is_plain:
        return None, None
    return first, next(iter(tied), None)
