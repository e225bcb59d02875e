"""torch.distributed.pipelining. Each rank trains its own run of a workload's stages."""

from __future__ import annotations

import copy
import math
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.optim import Optimizer

from truestep import Context, RunSpec, Stage, Unsupported
from truestep_torch.ranks import join_ranks
from truestep_torch.strategy import Eager

_SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}


class _Part(nn.Module):
    """The schedule hands the first part, and the loss, only the number of a micro-batch."""

    def __init__(self, model: nn.Module, stages: Sequence[Stage], is_first: bool) -> None:
        super().__init__()
        self.own = nn.ModuleList(model.get_submodule(stage.module) for stage in stages)
        self.runs = [stage.run or module for stage, module in zip(stages, self.own)]
        self.is_first = is_first
        self.micro_batches: Sequence[Mapping[str, Tensor]] = ()

    def forward(self, given: Tensor) -> Tensor:
        value: Any = self.micro_batches[int(given)] if self.is_first else given
        for run in self.runs:
            value = run(value)
        output: Tensor = value.contiguous()
        return output


class Pipeline(Eager):
    def __init__(self, model: nn.Module, spec: RunSpec, context: Context, device: torch.device):
        join_ranks(device, context.options)
        shapes = _shapes(copy.deepcopy(model), context, device)
        super().__init__(model, spec, context, device)
        self.checkpoint_format = "dcp"
        stages, self._score = context.workload.stages(model)
        if len(stages) < context.ranks:
            raise Unsupported(f"its {len(stages)} stages are too few for {context.ranks} ranks")
        cuts = [len(stages) * rank // context.ranks for rank in range(context.ranks + 1)]
        first, end = cuts[context.rank : context.rank + 2]
        self._part = _Part(model, stages[first:end], is_first=not first)
        state = model.state_dict(keep_vars=True)
        own = set(map(id, self._part.state_dict(keep_vars=True).values()))
        self._own = {name for name, tensor in state.items() if id(tensor) in own}
        every = [
            {*map(id, _Part(model, stages[a:b], False).parameters())}
            for a, b in zip(cuts, cuts[1:])
        ]
        trained = (weight for weight in model.parameters() if weight.requires_grad)
        self._tied = [weight for weight in trained if sum(id(weight) in ids for ids in every) > 1]
        self._calls = 2 if spec.variant("calls") else 1
        self._is_scaled = spec.variant("calls") != "two"
        stage = pipelining.PipelineStage(
            self._part, context.rank, context.ranks, device, shapes[first], shapes[end]
        )
        schedule = _SCHEDULES[spec.variant("pipeline", "gpipe")]
        turns = spec.accumulation // self._calls
        self._schedule = schedule(stage, turns, self._loss, scale_grads=self._is_scaled)
        self._passes = 0

    def _loss(self, output: Tensor, number: Tensor) -> Tensor:
        loss = self._score(output, self._part.micro_batches[int(number)])
        self._losses.append(loss.detach())
        return loss / (self._calls if self._is_scaled else self.spec.accumulation)

    def run_passes(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> float:
        moved = [{n: t.to(self.device) for n, t in inputs.items()} for inputs in micro_batches]
        self._part.micro_batches = moved
        self._losses: list[Tensor] = []
        for numbers in torch.arange(len(moved), device=self.device).chunk(self._calls):
            self._schedule.step(*[numbers] * self._part.is_first, target=numbers)
            self._passes += len(numbers)
        for weight in self._tied:
            summed = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(summed)
            weight.grad = summed if self._holds(weight) else None
        loss = sum(self._losses[-len(moved) :], torch.zeros((), device=self.device)) / len(moved)
        dist.broadcast(loss, self.context.ranks - 1)
        return float(loss)

    def _holds(self, weight: Tensor) -> bool:
        return any(weight is own for own in self._part.parameters())

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """For an evaluation, which each rank makes on the whole model."""
        self.model.load_state_dict(self.whole(self.model.state_dict()))
        return super().forward(inputs)

    def clip(self, threshold: float) -> None:
        weights = {n: w for n, w in self.model.named_parameters() if w.grad is not None}
        norms = self.whole({name: weight.grad.norm() for name, weight in weights.items()})  # type: ignore[union-attr]
        total = math.sqrt(math.fsum(float(norm) ** 2 for norm in norms.values()))
        nn.utils.clip_grads_with_norm_(weights.values(), threshold, torch.tensor(total))

    def whole(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A rank shows its own copy of a tied weight, so that two that part are seen."""
        own = {name: tensor.detach().cpu() for name, tensor in tensors.items() if name in self._own}
        parts: list[Any] = [None] * self.context.ranks
        dist.all_gather_object(parts, own)
        return {**tensors, **{name: t for part in (*parts, own) for name, t in part.items()}}

    def save(self, folder: Path, optimizer: Optimizer) -> None:
        state: dict[str, object] = {f"model/{name}": t for name, t in self._own_state().items()}
        for name, weight in self.model.named_parameters():
            for slot, value in optimizer.state.get(weight, {}).items():
                state.update({} if value is None else {f"optimizer/{slot}/{name}": value})
        state["rates"] = torch.tensor(
            [g["lr"] for g in optimizer.param_groups], dtype=torch.float64
        )
        state_dict_saver.save(state, checkpoint_id=folder)

    def load(self, folder: Path, optimizer: Optimizer | None) -> None:
        state = {f"model/{name}": tensor for name, tensor in self._own_state().items()}
        saved: Mapping[str, Any] = FileSystemReader(folder).read_metadata().state_dict_metadata
        for key, entry in saved.items() if optimizer else ():
            if key == "rates" or (key.startswith("optimizer/") and key.split("/")[2] in self._own):
                place = self.device if entry.size else "cpu"
                state[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device=place)
        state_dict_loader.load(state, checkpoint_id=folder)
        if optimizer:
            optimizer.state.clear()
            for group, rate in zip(optimizer.param_groups, state["rates"].tolist()):
                group["lr"] = rate
            for _, slot, name in (key.split("/") for key in state if key.startswith("optimizer/")):
                value = state[f"optimizer/{slot}/{name}"]
                optimizer.state[self.model.get_parameter(name)][slot] = value

    def _own_state(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.model.state_dict().items() if name in self._own}

    def activity(self) -> Mapping[str, int]:
        return {"pipelining": self._passes}


def _shapes(model: nn.Module, context: Context, device: torch.device) -> list[Tensor]:
    """Before and after each stage. torch would find them by a pass that moves BatchNorm's state."""
    value: Any = {name: t.to(device) for name, t in context.example.micro_batches()[0].items()}
    found = [torch.zeros(1, dtype=torch.int64, device=device)]
    for stage in context.workload.stages(model.eval())[0]:
        value = (stage.run or model.get_submodule(stage.module))(value)
        found.append(value.detach().contiguous().requires_grad_())
    return found
