"""What can be seen of an executable from outside: its IR and its file in the cache."""

from __future__ import annotations

import dataclasses
import hashlib
import json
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


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.contiguous().flatten().view(torch.uint8).tolist())


def fingerprint(graph: Graph, settings: Settings, optimizer: Any) -> str:
    """Hash what shapes the executable, which leaves out weights, the seed and variables."""
    parts = [
        [(n.name, n.args, n.kwargs, n.outputs, n.label) for n in graph.nodes],
        [(n.block, n.segment, n.differentiable) for n in graph.nodes],
        [(value.shape, value.dtype) for value in graph.values],
        (graph.inputs, graph.weights, graph.outputs, graph.loss),
        dataclasses.replace(settings, random_seed=None, cache_path=None),
        optimizer,
    ]
    digest = hashlib.sha256(repr(parts).encode())
    for constant in graph.constants.values():
        digest.update(_bytes_of(constant))
    return digest.hexdigest()[:20]


def store_in_cache(directory: str, key: str) -> bool:
    """Write the executable's file. Return false if an earlier compilation already has."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    try:
        with Path(directory, f"{key}.popef").open("x") as file:
            file.write(f"Stands for executable {key} of the PopTorch emulator.\n")
    except FileExistsError:
        return False
    return True
