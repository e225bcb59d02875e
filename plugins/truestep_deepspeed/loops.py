"""The documented ways to drive a data-parallel engine through one step."""

from __future__ import annotations

import contextlib
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep import Batch, Context, RunSpec, Unsupported, recompute_blocks
from truestep_deepspeed.settings import WITHOUT_ACCUMULATION


class DataParallel:
    def __init__(self, deepspeed: Any, model: nn.Module, spec: RunSpec, context: Context) -> None:
        self.module, self.spec, self.context = model, spec, context
        is_managed = context.data["config"].get("managed_gradient_accumulation", True)
        self.loop = spec.variant("loop", "managed" if is_managed else "unmanaged")
        needed = {"torch_style": "scale", "unmanaged": "managed_gradient_accumulation"}.get(
            self.loop
        )
        if needed and not hasattr(deepspeed.DeepSpeedEngine, needed):
            raise Unsupported(f"deepspeed {deepspeed.__version__} has no {self.loop} loop")
        layout, reentrant = context.workload.layout, spec.variant("checkpointing") == "reentrant"
        stage = context.data["config"].get("zero_optimization", {}).get("stage", 0)
        if reentrant and layout.reused and spec.variant("stage", str(stage)) in ("2", "3"):
            raise Unsupported("ZeRO 2 and 3 assert that a reentrant block reduces no layer twice")
        if spec.recompute:
            recompute_blocks(model, layout, reentrant, checkpoint_function(deepspeed, spec))

    def step(self, engine: Any, batch: Batch) -> float:
        micro_batches = self._on_device(engine, batch)
        if self.loop in WITHOUT_ACCUMULATION:
            return self._step_by_hand(engine, micro_batches)
        count, losses = len(micro_batches), []
        for turn, (inputs, weight) in enumerate(
            zip(micro_batches, self._weights(engine, batch)), 1
        ):
            is_last = turn == count
            if self.loop == "boundary":
                engine.set_gradient_accumulation_boundary(is_last)
            waits = self.loop == "no_sync" and not is_last
            with engine.no_sync() if waits else contextlib.nullcontext():
                loss = engine(inputs) * weight
                if self.loop == "predivided":
                    engine.backward(loss / count, scale_wrt_gas=False)
                elif self.loop == "torch_style":
                    engine.scale(loss).backward()
                else:
                    engine.backward(loss)
            if is_last or self.loop not in ("boundary", "unmanaged"):
                engine.step()
            losses.append(loss.detach())
        return float(torch.stack(losses).mean())

    def _step_by_hand(self, engine: Any, micro_batches: Sequence[Mapping[str, Tensor]]) -> float:
        losses = []
        for inputs in micro_batches:
            losses.append(engine(inputs) / len(micro_batches))
            if self.loop == "repeated":
                engine.backward(losses[-1])
        total = torch.stack(losses).sum()
        if self.loop == "summed":
            engine.backward(total)
        elif self.loop == "retained":
            engine.backward(total * 0.25, retain_graph=True)
            engine.backward(total * 0.75)
        engine.step()
        return float(total.detach())

    def _weights(self, engine: Any, batch: Batch) -> list[float]:
        """What each loss is multiplied by, given that the engine averages over all of them."""
        if self.spec.weighting == "equal":
            return [1.0] * self.spec.accumulation
        counts = [
            self.context.workload.tokens(m) for m in batch.micro_batches(self.context.replica)
        ]
        total = torch.tensor(sum(counts), device=engine.device)
        dist.all_reduce(total)
        return [count * len(counts) * self.context.ranks / int(total) for count in counts]

    @torch.no_grad()
    def evaluate(self, engine: Any, batch: Batch) -> float:
        engine.eval()
        losses = [engine(inputs) for inputs in self._on_device(engine, batch)]
        engine.train()
        return float(torch.stack(losses).mean())

    def _on_device(self, engine: Any, batch: Batch) -> Sequence[Mapping[str, Tensor]]:
        return [
            {name: tensor.to(engine.device) for name, tensor in inputs.items()}
            for inputs in batch.micro_batches(self.context.replica)
        ]


def checkpoint_function(deepspeed: Any, spec: RunSpec) -> Any:
    is_reentrant = spec.variant("checkpointing") == "reentrant"
    checkpointing = deepspeed.checkpointing
    return checkpointing.checkpoint if is_reentrant else checkpointing.non_reentrant_checkpoint
