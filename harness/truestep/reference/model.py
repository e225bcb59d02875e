"""The CPU's two models of a step: exact in float64, and a twin in the target's types."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.errors import Unsupported
from truestep.protocol.tensorfile import TensorFile
from truestep.reference.arithmetic import forward_rules, twin_kernels
from truestep.reference.optimizer import CpuOptimizer
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.toolkit import DTYPES
from truestep.trace import Trace
from truestep.trainer import Batch
from truestep.worker.session import use_threads
from truestep.workloads.base import Workload, derive_seed, open_workload

_WORTH_FREEING = 1 << 16
_NUDGES = {"fp32": 2.0**-19, "bf16": 2.0**-8, "fp16": 2.0**-11}


@dataclass
class Outcome:
    loss: Tensor
    gradients: dict[str, Tensor]
    """Without the tensors that the step did not use."""
    buffers: dict[str, Tensor]


@functools.lru_cache(maxsize=16)
def _skeleton(info: WorkloadInfo, types: tuple[str, str] | None) -> tuple[Workload, nn.Module]:
    """A model whose tensors each replay overwrites. Building one costs more than a step."""
    workload = open_workload(info)
    model = workload.build(RunSpec(workload=info.name))
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(DTYPES[types[1]] if types else torch.float64)
    _hollow_out(model)
    return workload, model


def _hollow_out(model: nn.Module) -> None:
    """Between replays only the shapes of a large model's weights are needed."""
    for parameter in model.parameters():
        if parameter.numel() >= _WORTH_FREEING:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)


class CpuModel:
    """Replays the steps of one trace. Dropout is always off: a device's stream is its own."""

    def __init__(self, trace: Trace, threads: int) -> None:
        self.trace, self.spec, self.numerics = trace, trace.spec, trace.numerics
        self.workload, self.exact = _skeleton(trace.workload, None)
        self._threads = threads
        use_threads(self.exact, threads)
        self.parameters = dict(self.exact.named_parameters())
        self.trainable = [name for name, p in self.parameters.items() if p.requires_grad]
        state = self.exact.state_dict(keep_vars=True)
        self.buffers = {name: b for name, b in self.exact.named_buffers() if name in state}
        first_names = {id(t): name for name, t in {**self.parameters, **self.buffers}.items()}
        self.aliases = {n: first_names[id(t)] for n, t in state.items() if n != first_names[id(t)]}
        """The second names of tied tensors."""
        self.unsaved = {name for name, _ in self.exact.named_buffers()} - set(state)
        self.shows_gradients = "gradients" in trace.features
        # A resume keeps its own momentum masks, and takes the checkpoint's weight masks.
        owner = self.origin().trace if self.spec.sparsity is not None else trace
        self._masks = TensorFile.open(owner.given_file).section("masks")

    def origin(self) -> CpuModel:
        """The model of the run that this one continues, or else this one."""
        earlier = self.trace.resumed_from
        return CpuModel(Trace.read(earlier), self._threads).origin() if earlier else self

    def weight_masks(self, step: int) -> Mapping[str, Tensor]:
        in_force = self.spec.sparsity is not None and step > self.spec.prune_after
        return self._masks if in_force else {}

    def optimizer(self, is_twin: bool) -> CpuOptimizer:
        masks = self._masks if self.spec.momentum_mask is not None else {}
        return CpuOptimizer(self.spec, self.numerics, masks, is_twin)

    def batch(self, index: int, whole: bool = False) -> Batch:
        spec = self.spec
        if whole:
            spec = spec.replace(micro_batch=spec.global_batch, accumulation=1, replicas=1)
        file = self.trace.batch_file(index)
        if not file.exists():  # a step that only a continuation of this run took
            return Batch(index, self.workload.batch(self.spec, index).inputs, spec)
        return Batch(index, dict(TensorFile.open(file)), spec)

    def shares(self, batch: Batch) -> list[list[float]]:
        """How much each micro-batch of each replica weighs in the step."""
        by_tokens = batch.spec.weighting == "tokens"
        counts = [
            [self.workload.tokens(micro) if by_tokens else 1 for micro in batch.micro_batches(r)]
            for r in range(batch.spec.replicas)
        ]
        total = sum(map(sum, counts))
        return [[count / total for count in replica] for replica in counts]

    def replay(
        self,
        weights: Mapping[str, Tensor],
        batch: Batch,
        *,
        twin: int | None = None,
        loss_scale: float = 1.0,
        masks: Mapping[str, Tensor] | None = None,
        training: bool = True,
        shares: Sequence[Sequence[float]] | None = None,
    ) -> Outcome:
        """One step's loss, gradients and buffers: exact, by twin 0, or by a nudged twin."""
        if obstacle := self.trace.workload.obstacle:
            raise Unsupported(f"the CPU cannot replay {self.spec.workload}, since {obstacle}")
        numerics, is_twin = self.numerics, twin is not None
        generator = torch.Generator().manual_seed(derive_seed("twin", twin, batch.index))
        model = self._load(weights, twin, generator).train(training)
        if not is_twin:
            loss_scale = 1.0
        elif twin:
            loss_scale *= 0.5 + 0.5 * float(torch.rand((), generator=generator))
        accumulation = DTYPES[numerics.accumulation] if is_twin else torch.float64
        reduction = DTYPES[numerics.reduction] if is_twin else torch.float64
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        outcome = Outcome(torch.zeros((), dtype=torch.float64), {}, {})
        with twin_kernels(numerics) if is_twin else contextlib.nullcontext():
            for replica, replica_shares in enumerate(shares or self.shares(batch)):
                for name in self.buffers:
                    model.get_buffer(name).copy_(weights[name])
                sums: dict[str, Tensor] = {}
                for micro, share in zip(batch.micro_batches(replica), replica_shares):
                    with forward_rules(numerics, is_twin), torch.set_grad_enabled(training):
                        loss = model(micro if is_twin else _in_float64(micro))
                    outcome.loss += loss.detach().double() * share
                    if training and share:
                        found = torch.autograd.grad(
                            loss * (share * loss_scale), list(trainable.values()), allow_unused=True
                        )
                        _add(sums, dict(zip(trainable, found)), accumulation)
                        del found
                _add(outcome.gradients, sums, reduction)
                del sums
                if replica == 0:
                    outcome.buffers = {n: model.get_buffer(n).clone() for n in self.buffers}
        _hollow_out(model)
        for name, gradient in outcome.gradients.items():
            if is_twin:
                gradient = gradient.float() / loss_scale
            if masks and name in masks:
                gradient = gradient * masks[name]
            outcome.gradients[name] = gradient
        return outcome

    def skeleton(self, twin: int | None) -> nn.Module:
        """The module in which the exact model, or a twin, is replayed."""
        types = None if twin is None else (self._working_type, self.numerics.buffers)
        return _skeleton(self.trace.workload, types)[1]

    @property
    def _working_type(self) -> str:
        return self.numerics.storage if self.numerics.autocast else self.numerics.compute

    def _load(
        self, weights: Mapping[str, Tensor], twin: int | None, generator: torch.Generator
    ) -> nn.Module:
        numerics, working = self.numerics, self._working_type
        model = self.skeleton(twin)
        nudge = _NUDGES[
            "fp16" if numerics.tf32 and numerics.compute == "fp32" else numerics.compute
        ]
        for name, parameter in model.named_parameters():
            value = weights[name]
            if twin is None:
                # A free-running exact model keeps its own float64 weights unrounded.
                is_own = value.dtype == torch.float64
                parameter.data = value if is_own else value.to(DTYPES[working]).double()
                continue
            if twin:
                value = value * (1 + nudge * (2 * torch.rand(value.shape, generator=generator) - 1))
            parameter.data = value.to(DTYPES[working])
        return model


def _in_float64(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}


def _add(sums: dict[str, Tensor], terms: Mapping[str, Tensor | None], dtype: torch.dtype) -> None:
    for name, term in terms.items():
        if term is not None:
            sums[name] = sums[name] + term.to(dtype) if name in sums else term.to(dtype)
