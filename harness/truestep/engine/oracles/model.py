"""The CPU's two models of a step: exact in float64, and a twin in the target's types."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.tape.format import Recording
from truestep.capture.tape.own_backward import Listener, listening
from truestep.capture.tape.recorder import Recorder, names_in
from truestep.engine.measure.arithmetic import forward_rules, twin_kernels
from truestep.engine.oracles.optimizer import CpuOptimizer
from truestep.engine.oracles.skeletons import hollow_out, is_large_and_frozen, paired, skeleton_of
from truestep.engine.oracles.tape import Replay
from truestep.engine.oracles.widened import widening
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.protocol.tensorfile import TensorFile
from truestep.target import WorkloadInfo
from truestep.toolkit import DTYPES
from truestep.trace import Step, Trace
from truestep.trainer import Batch
from truestep.workloads.base import derive_seed
from truestep.workloads.own import OwnWorkload

_NARROW: set[WorkloadInfo] = set()
"""Workloads that have turned out not to run in float64."""
_WIDE_AT_ONCE: set[WorkloadInfo] = set()
"""Those that have turned out to need their frozen weights as plain tensors."""
NUDGES = {"fp32": 2.0**-19, "bf16": 2.0**-8, "fp16": 2.0**-11}


@dataclass
class StepOutcome:
    loss: Tensor
    gradients: dict[str, Tensor]
    """The gradients by name, without the tensors that the step did not use."""
    buffers: dict[str, Tensor]


class CpuModel:
    """Replays the steps of one trace. Dropout is always off: a device's stream is its own."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.spec, self.numerics = trace, trace.spec, trace.numerics
        self.workload, self.exact = skeleton_of(trace.workload, None)
        self._listener = Listener()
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
        self._masks = snapshots.given(owner, "masks")

    def origin(self) -> CpuModel:
        """The model of the run that this one continues, or else this one."""
        earlier = self.trace.resumed_from
        return CpuModel(Trace.read(earlier)).origin() if earlier else self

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
    ) -> StepOutcome:
        """One step's loss, gradients and buffers: exact, by twin 0, or by a nudged twin."""
        if obstacle := self.trace.workload.obstacle:
            raise Unsupported(f"the CPU cannot rebuild {self.spec.workload}, since {obstacle}")
        generator = torch.Generator().manual_seed(derive_seed("twin", twin, batch.index))
        if twin:
            loss_scale = nudged_scale(loss_scale, generator)
        replay = functools.partial(self._replay, weights, batch, training, generator, twin)
        arguments = (shares or self.shares(batch), loss_scale, masks)
        info = self.trace.workload
        while twin is None and info not in _NARROW:
            try:
                outcome = replay(*arguments, taped=False)
            except (RuntimeError, TypeError, AssertionError):
                (_NARROW if info in _WIDE_AT_ONCE or not info.frozen else _WIDE_AT_ONCE).add(info)
            else:
                # A mask made of float64's least value is infinite once the model narrows it.
                # A row that is all masked may then leave the loss finite, but not the gradients.
                finite = (t.sum().isfinite() for t in (outcome.loss, *outcome.gradients.values()))
                if not isinstance(self.workload, OwnWorkload) or all(finite):
                    return outcome
                break
        return replay(*arguments, taped=twin is None)

    def replay_step(self, step: Step, twin: int | None = None) -> StepOutcome:
        """`replay` of one of the trace's steps, from the weights with which the target began it."""
        assert step.before is not None
        weights, batch = snapshots.tensors(step.before, "weights"), self.batch(step.batch)
        masks, scale = self.weight_masks(step.number), step.before.loss_scale
        return self.replay(weights, batch, twin=twin, loss_scale=scale, masks=masks)

    def _replay(
        self,
        weights: Mapping[str, Tensor],
        batch: Batch,
        training: bool,
        generator: torch.Generator,
        twin: int | None,
        shares: Sequence[Sequence[float]],
        loss_scale: float,
        masks: Mapping[str, Tensor] | None,
        taped: bool,
    ) -> StepOutcome:
        model = self._in_float32(weights) if taped else self._load(weights, twin, generator)
        frozen = [] if taped or twin is not None else filter(self._stays_narrow, model.parameters())
        model.train(training)
        buffers: dict[str, Tensor] = {}

        def one_pass(replica: int, turn: int, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
            for name in self.buffers if turn == 0 else ():
                model.get_buffer(name).copy_(weights[name])
            micro, weight = batch.micro_batches(replica)[turn], weight * training
            if taped:
                found = self._through_a_tape(model, weights, micro, weight)
            else:
                found = self._directly(model, micro, weight, twin is not None)
            if replica == 0:
                buffers.update({name: model.get_buffer(name).clone() for name in self.buffers})
            return found

        try:
            with self.workload.plain_kernels(), widening(model, frozen):
                outcome = self.combined(one_pass, shares, twin, loss_scale, masks)
        finally:
            hollow_out(model)
        outcome.buffers = buffers
        return outcome

    def _directly(
        self, model: nn.Module, micro: Mapping[str, Tensor], weight: float, is_twin: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        with twin_kernels(self.numerics) if is_twin else contextlib.nullcontext():
            rules = forward_rules(self.numerics, is_twin)
            with listening(self._listener), rules, torch.set_grad_enabled(model.training):
                loss = model(micro if is_twin else _in_float64(micro))
            return loss, _gradients(model, loss * weight) if weight else {}

    def _through_a_tape(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor],
        micro: Mapping[str, Tensor],
        weight: float,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One pass through a tape, for a model that does not run in float64: its calls do."""
        recording, _ = self._taped(model, micro)
        replay = Replay(recording, lambda name: self._as_worked_with(weights[name]))
        replay.cut = set(range(len(replay.tape.spans)))  # as in every other replay of the model
        result = replay.run()
        return result.roots[0], {n: g * weight for n, g in result.gradients.items() if weight}

    def _taped(
        self, model: nn.Module, micro: Mapping[str, Tensor]
    ) -> tuple[Recording, dict[str, Tensor]]:
        inputs = {name: t.float() if t.is_floating_point() else t for name, t in micro.items()}
        with Recorder().installed() as recorder, forward_rules(self.numerics, is_twin=False):
            recorder.begin(names_in(model))
            loss = model(inputs)
            recording = recorder.finish([loss])
            self._listener.has_functions |= bool(recording.tape.spans)
            self._listener.recomputes |= recorder.recomputes
            return recording, _gradients(model, loss)

    def own_tape(
        self, weights: Mapping[str, Tensor], micro: Mapping[str, Tensor]
    ) -> tuple[Recording, dict[str, Tensor]]:
        """A pass of the model in float32, and the gradients that its own backward pass gives."""
        with self.in_float32(weights, micro) as (model, inputs):
            return self._taped(model, inputs)

    @contextlib.contextmanager
    def in_float32(
        self, weights: Mapping[str, Tensor], micro: Mapping[str, Tensor]
    ) -> Iterator[tuple[nn.Module, dict[str, Tensor]]]:
        """The model in float32 and in training mode, with a micro-batch in that type."""
        model = self._in_float32(weights).train()
        for name in self.buffers:
            model.get_buffer(name).copy_(weights[name])
        try:
            with self.workload.plain_kernels(), forward_rules(self.numerics, is_twin=False):
                yield (
                    model,
                    {n: t.float() if t.is_floating_point() else t for n, t in micro.items()},
                )
        finally:
            model.zero_grad(set_to_none=True)
            hollow_out(model)

    @property
    def quantises(self) -> bool:
        return "quantised" in self.trace.workload.traits

    @property
    def has_own_backward(self) -> bool:
        """Whether the replays so far have met a custom function or a recompute."""
        return self._listener.has_functions or self._listener.recomputes

    def combined(
        self,
        one_pass: Callable[[int, int, float], tuple[Tensor, dict[str, Tensor]]],
        shares: Sequence[Sequence[float]],
        twin: int | None,
        loss_scale: float,
        masks: Mapping[str, Tensor] | None,
    ) -> StepOutcome:
        """A step from its passes. `one_pass(replica, turn, weight)` gives a loss, and the
        gradients of `weight` times it.
        """
        is_twin = twin is not None
        loss_scale = loss_scale if is_twin else 1.0
        accumulation = DTYPES[self.numerics.accumulation] if is_twin else torch.float64
        reduction = DTYPES[self.numerics.reduction] if is_twin else torch.float64
        outcome = StepOutcome(torch.zeros((), dtype=torch.float64), {}, {})
        for replica, replica_shares in enumerate(shares):
            sums: dict[str, Tensor] = {}
            for turn, share in enumerate(replica_shares):
                loss, found = one_pass(replica, turn, share * loss_scale)
                outcome.loss += loss.detach().double().reshape(()) * share
                _add(sums, found if share else {}, accumulation)
                del found
            _add(outcome.gradients, sums, reduction)
            del sums
        for name, gradient in outcome.gradients.items():
            if is_twin:
                gradient = gradient.float() if loss_scale == 1 else gradient.float() / loss_scale
            if masks and name in masks:
                gradient = gradient * masks[name]
            outcome.gradients[name] = gradient
        return outcome

    @contextlib.contextmanager
    def rules(self, is_twin: bool) -> Iterator[None]:
        """Apply the declared arithmetic to a tape, which has autocast's casts on it already."""
        kernels = twin_kernels(self.numerics) if is_twin else contextlib.nullcontext()
        with kernels, forward_rules(self.numerics, is_twin=False):
            yield

    @property
    def nudge(self) -> float:
        is_tf32 = self.numerics.tf32 and self.numerics.compute == "fp32"
        return NUDGES["fp16" if is_tf32 else self.numerics.compute]

    def skeleton(self, twin: int | None) -> nn.Module:
        """The module in which the exact model, or a twin, is replayed."""
        types = None if twin is None else (self._working_type, self.numerics.buffers)
        return skeleton_of(self.trace.workload, types)[1]

    @property
    def _working_type(self) -> str:
        return self.numerics.storage if self.numerics.autocast else self.numerics.compute

    def _load(
        self, weights: Mapping[str, Tensor], twin: int | None, generator: torch.Generator
    ) -> nn.Module:
        model = self.skeleton(twin)
        for parameter, value in paired(model, weights):
            if twin is None:
                parameter.data = self._as_worked_with(value)
                if not self._stays_narrow(parameter):
                    parameter.data = parameter.data.double()
                continue
            if twin:
                signs = 2 * torch.rand(value.shape, generator=generator) - 1
                value = value * (1 + self.nudge * signs)
            parameter.data = value.to(DTYPES[self._working_type])
        return model

    def _stays_narrow(self, weight: nn.Parameter) -> bool:
        """Whether the exact model widens this weight only while it uses it."""
        info = self.trace.workload
        return is_large_and_frozen(weight) and info.frozen > 0 and info not in _WIDE_AT_ONCE

    def _as_worked_with(self, weight: Tensor) -> Tensor:
        """A weight in the working type. A free-running exact model's stay in float64."""
        return weight if weight.dtype == torch.float64 else weight.to(DTYPES[self._working_type])

    def _in_float32(self, weights: Mapping[str, Tensor]) -> nn.Module:
        model = skeleton_of(self.trace.workload, ("fp32", "fp32"))[1]
        for parameter, value in paired(model, weights):
            parameter.data = self._as_worked_with(value).float()
        return model


def nudged_scale(loss_scale: float, generator: torch.Generator) -> float:
    """Another loss scale, so that every sum of gradients rounds anew, as if reordered."""
    return loss_scale * (0.5 + 0.5 * float(torch.rand((), generator=generator)))


def _gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """The loss's gradients, by `backward`, since a reentrant recompute allows nothing else."""
    if not loss.requires_grad:
        return {}
    try:
        loss.backward()
        found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {name: g.to_dense() if g.is_sparse else g for name, g in found.items()}
    finally:
        model.zero_grad(set_to_none=True)


def _in_float64(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}


def _add(sums: dict[str, Tensor], terms: Mapping[str, Tensor | None], dtype: torch.dtype) -> None:
    """Not in place, since autograd may give two weights the same memory for their gradients."""
    for name, term in terms.items():
        if term is not None:
            sums[name] = sums[name] + term.to(dtype) if name in sums else term.to(dtype)
