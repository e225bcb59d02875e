"""What can be seen of an executable from outside: its IR and its file in the cache."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from ._graph import Graph, Node
from ._options import Settings

_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}


def _op_type(node: Node) -> str:
    name = node.name.split(".")[1]
    return "MatMul" if name in _MATMULS else name.title().replace("_", "")


def popart_ir(graph: Graph, recompute: bool) -> str:
    """Describe the forward operations in the JSON layout of PopART, where every value is text."""
    names = {slot: name for name, slot in graph.weights.items()}

    def tensors(slots: list[int]) -> list[dict[str, str]]:
        return [{"name": names.get(s, f"t{s}"), "index": str(i)} for i, s in enumerate(slots)]

    operations = [
        {
            "type": _op_type(node),
            "name": node.label or _op_type(node),
            "inputs": tensors(node.reads),
            "outputs": tensors(node.outputs),
            "attributes": {
                "recompute": "YES" if recompute else "NO",
                "__ipu_number": str(node.block.ipu),
                "__pipeline_stage": str(node.block.stage),
            },
        }
        for node in graph.nodes
    ]
    return json.dumps({"maingraph": operations}, separators=(",", ":"))


def _numbers_of(node: Node) -> list[Any]:
    return [node.args[key] if isinstance(key, int) else node.kwargs[key] for key in node.numbers]


def _with_numbers(node: Node, numbers: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    new = dict(zip(node.numbers, numbers))
    args = tuple(new.get(position, arg) for position, arg in enumerate(node.args))
    return args, {name: new.get(name, arg) for name, arg in node.kwargs.items()}


def fingerprint(graph: Graph, settings: Settings, optimizer: Any) -> str:
    """Hash what PopART does, which leaves out weights, the seed and the values of constants."""
    parts = [
        [(n.name, _with_numbers(n, [type(x) for x in _numbers_of(n)])) for n in graph.nodes],
        [(n.outputs, n.label, n.block, n.segment, n.differentiable) for n in graph.nodes],
        [(value.shape, value.dtype) for value in graph.values],
        (graph.inputs, graph.weights, graph.outputs, graph.loss),
        dataclasses.replace(settings, random_seed=None, cache_path=None),
        optimizer,
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def through_cache(directory: str, key: str, graph: Graph) -> bool:
    """Give the graph the constants of a cached executable and return true, or else store it."""
    file = Path(directory, f"{key}.popef")
    if file.exists():
        constants, numbers = torch.load(file, weights_only=True)
        graph.constants.update(constants)
        for node, stored in zip(graph.nodes, json.loads(numbers)):
            node.args, node.kwargs = _with_numbers(node, stored)
        return True
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.getpid()}")
    torch.save([graph.constants, json.dumps([_numbers_of(node) for node in graph.nodes])], draft)
    draft.replace(file)
    return False
