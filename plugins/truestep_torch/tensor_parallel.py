"""Tensor parallelism with DTensor, by a plan that fits any model's linear layers."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, ContextManager, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.experimental import implicit_replication

from truestep import Context, Layout, RunSpec, Unsupported
from truestep_torch import fsdp2
from truestep_torch.ranks import join_ranks, mesh_of
from truestep_torch.strategy import Eager


class TensorParallel(Eager):
    def __init__(self, model: nn.Module, spec: RunSpec, context: Context, device: torch.device):
        join_ranks(device, context.options)
        sizes = {"data": spec.replicas, "tensor": context.ranks // spec.replicas}
        self.mesh = mesh_of(device.type, **sizes)
        self.splits_loss = spec.variant("loss") == "parallel"
        self.split = _parallelize(model, spec, context.workload.layout, self.mesh["tensor"])
        super().__init__(model, spec, context, device)
        self.checkpoint_format = "dcp"

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        try:
            with self._splitting_loss():
                loss = super().forward(inputs)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            if not self.splits_loss:
                raise
            why = str(error).partition("\n")[0]
            raise Unsupported(f"loss_parallel refuses this model's loss: {why}") from None
        return loss.full_tensor() if isinstance(loss, DTensor) else loss

    @contextlib.contextmanager
    def reducing(self, now: bool) -> Iterator[None]:
        with self._splitting_loss(), super().reducing(now):
            yield

    def _splitting_loss(self) -> ContextManager[Any]:
        stack = contextlib.ExitStack()
        # Neither can be entered twice, and a step's own spans the backward pass too.
        if self.splits_loss and not DTensor._op_dispatcher._allow_implicit_replication:
            stack.enter_context(parallel.loss_parallel())
            stack.enter_context(implicit_replication())
        return stack

    def clip(self, threshold: float) -> None:
        """torch's own takes the tensors of only one mesh at a time."""
        groups = collections.defaultdict(list)
        for weight in self.model.parameters():
            if weight.grad is not None:
                groups[getattr(weight, "device_mesh", None)].append(weight)
        norms = (nn.utils.get_total_norm([w.grad for w in own]) for own in groups.values())  # type: ignore[misc]
        total = torch.stack(
            [n.full_tensor() if isinstance(n, DTensor) else n for n in norms]
        ).norm()
        for own in groups.values():
            nn.utils.clip_grads_with_norm_(own, threshold, total)

    def whole(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return fsdp2.whole(tensors)

    def activity(self) -> Mapping[str, int]:
        return {**super().activity(), **self.split}


class ShardedTensorParallel(TensorParallel, fsdp2.Fsdp2):
    """FSDP2 then shards each rank's part over the replicas."""

    def data_mesh(self) -> DeviceMesh:
        mesh: DeviceMesh = self.mesh["data"]
        return mesh

    def activity(self) -> Mapping[str, int]:
        return self.split


class _AlongTheSequence(parallel.SequenceParallel):
    """For a norm whose neighbours take and give whole tensors."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def entered(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
            return (DTensor.from_local(inputs[0], device_mesh, [Replicate()], run_check=False),)

        module.register_forward_pre_hook(entered)
        super()._apply(module, device_mesh)
        module.register_forward_hook(lambda _, __, output: output.full_tensor())
        return module


def _parallelize(
    model: nn.Module, spec: RunSpec, layout: Layout, mesh: DeviceMesh
) -> dict[str, int]:
    """Return how often each feature was applied."""
    holders = collections.defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        holders[weight].append(name)
    # DTensor cannot update a weight that has fewer rows than there are ranks.
    plain = _plain(model, nn.Linear, holders)
    linear = [name for name in plain if len(model.get_parameter(f"{name}.weight")) >= mesh.size()]
    if not (linear or layout.head):
        raise Unsupported("it has no plain linear layer to split")
    plan: dict[str, parallel.ParallelStyle] = {}
    for place, name in enumerate(linear):
        is_even = _splits_evenly(model.get_submodule(name), mesh)
        by_rows = parallel.RowwiseParallel(input_layouts=Replicate())
        by_columns = parallel.ColwiseParallel(output_layouts=Replicate())
        plan[name] = by_rows if place % 2 and is_even else by_columns
    for first, second in layout.pairs:
        if _splits_evenly(model.get_submodule(second), mesh):
            plan[first], plan[second] = parallel.ColwiseParallel(), parallel.RowwiseParallel()
    if (splits_loss := spec.variant("loss") == "parallel") or not linear:
        head = layout.head or linear[-1]
        logits = Shard(-1) if splits_loss else Replicate()
        plan[head] = parallel.ColwiseParallel(
            output_layouts=logits, use_local_output=not splits_loss
        )
        if len(holders[model.get_parameter(f"{head}.weight")]) > 1 and layout.embedding:
            plan[layout.embedding] = parallel.RowwiseParallel(input_layouts=Replicate())
    counts = {"tensor parallelism": len(plan)}
    if spec.variant("norms") == "sequence":
        norms = _plain(model, nn.LayerNorm, holders)
        plan.update(dict.fromkeys(norms, _AlongTheSequence()))
        counts["sequence parallelism"] = len(norms)
    parallel.parallelize_module(model, mesh, plan)
    for names in holders.values():  # each of a tied weight's holders has got its own
        weight = max(map(model.get_parameter, names), key=lambda own: isinstance(own, DTensor))
        for owner, _, short in (name.rpartition(".") for name in names):
            setattr(model.get_submodule(owner), short, weight)
    return counts


def _splits_evenly(linear: Any, mesh: DeviceMesh) -> bool:
    return bool(linear.in_features % mesh.size() == 0)


def _plain(model: nn.Module, kind: type, holders: Mapping[Any, list[str]]) -> list[str]:
    """The modules of just that class whose weight is theirs alone, and is used by calling them."""
    attentions = (m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer))
    read = {inner for module in attentions for inner in module.modules()}
    names = [n for n, m in model.named_modules() if n and m not in read and type(m) is kind]
    weights: dict[str, Any] = {name: model.get_submodule(name).weight for name in names}
    return [n for n, w in weights.items() if len(holders[w]) == 1 and w.is_contiguous()]
