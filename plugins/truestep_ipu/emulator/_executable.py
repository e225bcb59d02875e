"""A compiled graph with its device memory: weights, optimizer state and random stream."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import torch

from . import _artifacts, _placement
from ._batching import Call, OutputStream, in_memory_order, map_leaves, micro_batch, to_device
from ._capture import capture, named_weights
from ._graph import Slot
from ._hyperparameters import Hyperparameters
from ._options import Settings
from ._random import RandomStream, round_stochastically, seed_for
from ._replay import Replay
from ._types import Error, ReductionType
from ._update import DeviceOptimizer

_GRADIENT = "Gradient___"


@contextlib.contextmanager
def _apart_from_host(differentiate: bool) -> Iterator[None]:
    """Ignore the caller's autograd mode, and leave the caller's random numbers alone."""
    state = torch.get_rng_state()
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(differentiate):
            yield
    finally:
        torch.set_rng_state(state)


class Executable:
    """Compiles on construction. ``hyperparameters`` is ``None`` for inference."""

    def __init__(
        self,
        module: torch.nn.Module,
        call: Call,
        settings: Settings,
        hyperparameters: Hyperparameters | None,
        group_of: dict[str, int],
    ) -> None:
        training = hyperparameters is not None
        call.check_divisible(settings)
        self._settings = settings
        self._layout = call.layout
        self._input_paths = list(call.tensors)
        self.random = RandomStream([settings.random_seed or 0])
        self.optimizer: DeviceOptimizer | None = None
        self._trained: list[str] = []
        with _apart_from_host(differentiate=True):
            self._graph = graph = capture(module, call, settings, training)
            _placement.check_layout(graph, settings, training)
            self.ipus = _placement.ipus_needed(graph, settings)
            self._recompute = (
                training and settings.auto_recomputation and _placement.is_pipeline(graph, settings)
            )
            self._replay = Replay(graph, self._recompute)
            self._allocate(named_weights(module))
            if hyperparameters is not None:
                self._trained = self._reached_by_backward(call, named_weights(module))
                trained = {name: self._replicas[0][name] for name in self._trained}
                self.optimizer = DeviceOptimizer(hyperparameters, trained, group_of)
        self._check_anchors()
        _placement.check_memory(graph, self._bytes_held())
        self._from_cache = False
        if settings.cache_path is not None and not settings.use_ipu_model:
            optimizer = self.optimizer and self.optimizer.compiled_in()
            key = _artifacts.fingerprint(graph, settings, optimizer)
            self._from_cache = _artifacts.through_cache(settings.cache_path, key, graph)

    def _allocate(self, host: dict[str, torch.Tensor]) -> None:
        shared = {name: to_device(host[name]) for name in self._graph.weights}
        changed = self._graph.changed_in_place()
        own = [name for name, slot in self._graph.buffers.items() if slot in changed]
        self._replicas = [
            {**shared, **{name: shared[name].clone() for name in own}}
            for _ in range(self._settings.replication_factor)
        ]

    def _reached_by_backward(self, call: Call, host: dict[str, torch.Tensor]) -> list[str]:
        """Find the parameters that get a gradient. No other is updated, not even by decay."""
        weights = self._replicas[0]  # Attaching uploads them again, so this run leaves no trace.
        names = [name for name in self._graph.parameters if host[name].requires_grad]
        leaves = [weights[name].requires_grad_() for name in names]
        inputs = micro_batch(list(call.tensors.values()), 0, self._settings.micro_batches)
        _, loss = self._replay(inputs, weights, "compile")
        if not loss.requires_grad:
            raise Error("The loss depends on no trainable parameter")
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        return [name for name, gradient in zip(names, gradients) if gradient is not None]

    def _bytes_held(self) -> dict[str, int]:
        """For each weight, the size of what stays on its IPU from step to step."""
        held = {name: t.numel() * t.element_size() for name, t in self._replicas[0].items()}
        for key, tensor in self.optimizer.state.items() if self.optimizer else ():
            held[key.partition("___")[2]] += tensor.numel() * tensor.element_size()
        if self.optimizer and self._settings.gradient_accumulation > 1:
            width = torch.finfo(self.optimizer.accumulator_type).bits // 8
            for name in self._trained:
                held[name] += self._replicas[0][name].numel() * width
        return held

    def _check_anchors(self) -> None:
        for _, long_name in self._settings.anchors:
            if long_name not in [_GRADIENT + name for name in self._trained]:
                raise Error(
                    f"Cannot anchor {long_name}: only {_GRADIENT}<name> can be, and only for a "
                    "parameter that is trainable, affects the loss and goes by its first name"
                )

    def tensor_names(self) -> list[str]:
        """Name the weights, the gradients and the optimizer's state."""
        state = self.optimizer.state if self.optimizer else {}
        return [*self._graph.weights, *(_GRADIENT + name for name in self._trained), *state]

    def ir(self) -> str:
        """Return the IR, which PopTorch does not have for an executable loaded from its cache."""
        if self._from_cache:
            return "unavailable (Cached executable)"
        return _artifacts.popart_ir(self._graph, self._recompute)

    def _check_same_weights(self, host: dict[str, torch.Tensor]) -> None:
        for name, tensor in self._replicas[0].items():
            if name not in host or host[name].shape != tensor.shape:
                raise Error(f"The module no longer has the {name} that it was compiled with")

    def upload(self, host: dict[str, torch.Tensor]) -> None:
        """Overwrite every replica's parameters and buffers with the host's."""
        self._check_same_weights(host)
        for name in self._replicas[0]:
            value = to_device(in_memory_order(host[name]))
            for weights in self._replicas:
                weights[name].detach().copy_(value)

    def download(self, host: dict[str, torch.Tensor]) -> None:
        """Overwrite the host's parameters and buffers with the first replica's."""
        self._check_same_weights(host)
        for name, tensor in self._replicas[0].items():
            in_memory_order(host[name]).copy_(tensor.detach())

    def run(self, call: Call) -> tuple[Any, dict[str, torch.Tensor]]:
        """Run every device iteration. Return forward's result and the anchored tensors."""
        call.check_matches(self._layout)
        settings = self._settings
        tensors = [call.tensors[path] for path in self._input_paths]
        outputs = [OutputStream(settings.output_mode) for _ in self._graph.outputs]
        anchors = {
            long_name: OutputStream(settings.output_mode) for _, long_name in settings.anchors
        }
        per_update = settings.gradient_accumulation * settings.replication_factor
        sums: dict[str, torch.Tensor] = {}
        with _apart_from_host(self.optimizer is not None):
            # Rows are taken in the order [iteration, accumulation step, replica, micro-batch].
            for index in range(settings.micro_batches):
                replica = index % settings.replication_factor
                inputs = micro_batch(tensors, index, settings.micro_batches)
                values, loss = self._replay(inputs, self._replicas[replica], self.random.next_key())
                for stream, value in zip(outputs, values):
                    stream.add(replica, value)
                if self.optimizer is None:
                    continue
                for name, gradient in zip(self._trained, self._gradients(self.optimizer, loss)):
                    if _GRADIENT + name in anchors:
                        anchors[_GRADIENT + name].add(replica, gradient)
                    total = gradient.float() + sums[name] if name in sums else gradient.float()
                    # Without an accumulator, the replicas add up gradients in their own type.
                    accumulates = settings.gradient_accumulation > 1
                    dtype = self.optimizer.accumulator_type if accumulates else gradient.dtype
                    sums[name] = total.to(dtype)
                if (index + 1) % per_update == 0:
                    divisor = per_update if settings.reduction is ReductionType.Mean else 1
                    self._update(self.optimizer, sums, divisor)
                    sums = {}
        joined = iter([stream.joined() for stream in outputs])
        result = map_leaves(lambda _: next(joined), self._graph.result, Slot)
        return result, {short: anchors[long].joined() for short, long in settings.anchors}

    def _gradients(self, optimizer: DeviceOptimizer, loss: torch.Tensor) -> Sequence[torch.Tensor]:
        leaves = [self._replicas[0][name] for name in self._trained]
        scale = torch.full(loss.shape, optimizer.loss_scaling).to(loss.dtype)
        return torch.autograd.grad(loss, leaves, scale)

    def _update(
        self, optimizer: DeviceOptimizer, sums: dict[str, torch.Tensor], divisor: int
    ) -> None:
        weights = {name: self._replicas[0][name].detach() for name in self._trained}
        sums = {name: total.contiguous() for name, total in sums.items()}
        exact = optimizer.updated(weights, sums, divisor)
        generator = None
        if self._settings.stochastic_rounding and not self._settings.use_ipu_model:
            generator = torch.Generator().manual_seed(seed_for(self.random.current_key, -1))
        for name, weight in weights.items():
            # There is no float32 master copy: this rounding is all that a float16 weight keeps.
            if generator is not None and weight.dtype == torch.float16:
                weight.copy_(round_stochastically(exact[name], generator))
            else:
                weight.copy_(exact[name])
