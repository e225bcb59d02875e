"""Preparing a plain model for the IPU: its loss, its placement and its serialized embedding."""

from __future__ import annotations

import itertools
from typing import Any, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep import Layout, Unsupported


class WithLoss(nn.Module):
    """PopTorch wants one final loss, marked inside forward, and its inputs as plain tensors."""

    PREFIX = "model."

    def __init__(self, poptorch: Any, model: nn.Module, input_names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, tuple(input_names)
        self.mark_loss = poptorch.identity_loss

    def forward(self, *inputs: Tensor) -> Tensor:
        loss: Tensor = self.mark_loss(self.model(dict(zip(self.input_names, inputs))), "none")
        return loss


def ipu_of_block(layout: Layout, ipus: int) -> dict[str, int]:
    used = min(ipus - 1, len(layout.blocks))
    return {name: 1 + i * used // len(layout.blocks) for i, name in enumerate(layout.blocks)}


def place(poptorch: Any, model: nn.Module, layout: Layout, ipus: int) -> list[str]:
    """Spread the blocks over IPUs 1 and up, and return the layer-to-IPU table.

    What follows them goes back to IPU 0, since layers that share a weight must share an IPU.
    """
    if layout.reused:
        raise Unsupported("a pipeline cannot go back to a block that it has passed")
    table = [("input layers", 0), *ipu_of_block(layout, ipus).items()]
    poptorch.BeginBlock(model, "input layers", ipu_id=0)
    if layout.after_blocks:
        table.append((layout.after_blocks, 0))
    for (_, previous), (name, ipu) in zip(table, table[1:]):
        if ipu != previous:  # each BeginBlock opens a stage
            poptorch.BeginBlock(model.get_submodule(name), name, ipu_id=ipu)
    stages = itertools.groupby(table, key=lambda row: row[1])
    return [f"IPU {ipu}: {', '.join(name for name, _ in rows)}" for ipu, rows in stages]


def keep_block_outputs(poptorch: Any, model: nn.Module, layout: Layout) -> None:
    """Recompute block by block, from the outputs kept here."""

    def keep(block: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return poptorch.recomputationCheckpoint(output)
        return (poptorch.recomputationCheckpoint(output[0]), *output[1:])

    for name in layout.blocks:
        model.get_submodule(name).register_forward_hook(keep)


class SplitEmbedding(nn.Module):
    """Equal blocks of rows, looked up one after another."""

    def __init__(self, whole: nn.Embedding, factor: int) -> None:
        super().__init__()
        self.rows, self.padding_idx = whole.num_embeddings // factor, whole.padding_idx
        blocks = whole.weight.detach().chunk(factor)
        self.parts = nn.ParameterList(
            nn.Parameter(block.clone(), whole.weight.requires_grad) for block in blocks
        )

    def forward(self, ids: Tensor) -> Tensor:
        found = []
        for index, part in enumerate(self.parts):
            own = ids - index * self.rows
            is_here = (own >= 0) & (own < self.rows)
            padding = None
            if self.padding_idx is not None and self.padding_idx // self.rows == index:
                padding = self.padding_idx % self.rows
            rows = F.embedding(own * is_here, part, padding)
            found.append(rows * is_here.unsqueeze(-1).to(rows.dtype))
        return sum(found[1:], found[0])


class Serialization:
    """Splits a model's embedding, and translates tensors between its names and the plain ones.

    As in Graphcore's BERT, a tied embedding keeps its weight whole and the head's product is
    serialized; an untied one is split into blocks of rows.
    """

    def __init__(self, poptorch: Any, model: nn.Module, layout: Layout, factor: int) -> None:
        self.factor = factor
        self.captured = 0
        """How often the serialized layer ran while PopTorch captured a graph."""
        self._whole = ""
        self._parts: list[str] = []
        if factor == 1 or layout.embedding is None:
            return
        embedding: Any = model.get_submodule(layout.embedding)
        if embedding.num_embeddings % factor:
            raise Unsupported(f"{embedding.num_embeddings} rows do not split into {factor} parts")
        if layout.head:
            layer = model.get_submodule(layout.head)
            self._serialize_product(poptorch, layer)
        else:
            layer = SplitEmbedding(embedding, factor)
            parent, _, attribute = layout.embedding.rpartition(".")
            setattr(model.get_submodule(parent), attribute, layer)
            self._whole = f"{layout.embedding}.weight"
            self._parts = [f"{layout.embedding}.parts.{index}" for index in range(factor)]

        def count(module: nn.Module, inputs: Any) -> None:
            self.captured += bool(poptorch.isRunningOnIpu())

        layer.register_forward_pre_hook(count)

    def _serialize_product(self, poptorch: Any, head: Any) -> None:
        def forward(hidden: Tensor) -> Any:
            mode = poptorch.MatMulSerializationMode.OutputChannels
            output = poptorch.serializedMatMul(hidden, head.weight.t(), mode, self.factor)
            return output if head.bias is None else output + head.bias

        head.forward = forward

    def joined(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors under the plain model's names, after whatever prefix they have."""
        plain = dict(tensors)
        for prefix in _prefixes(tensors, self._parts[0]) if self._parts else ():
            parts = [plain.pop(prefix + name) for name in self._parts]
            plain[prefix + self._whole] = torch.cat(parts) if parts[0].ndim == 2 else parts[0]
        return plain

    def split(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = dict(tensors)
        for prefix in _prefixes(tensors, self._whole) if self._parts else ():
            whole = own.pop(prefix + self._whole)
            parts = whole.chunk(self.factor) if whole.ndim == 2 else [whole] * self.factor
            own.update({prefix + name: part.clone() for name, part in zip(self._parts, parts)})
        return own


def _prefixes(tensors: Mapping[str, Tensor], name: str) -> list[str]:
    prefixes = (key[: -len(name)] for key in tensors if key.endswith(name))
    return [prefix for prefix in prefixes if not prefix or prefix.endswith(WithLoss.PREFIX)]
