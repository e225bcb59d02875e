"""Records the aten operations that forward runs, below autograd."""

from __future__ import annotations

import contextlib
from typing import Any, Hashable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _kernels
from ._batching import device_dtype, map_leaves, tensors_in
from ._graph import Block, Graph, Node, Slot, Value
from ._types import AutoStage, Error, require

# The origin of whatever can change between calls. Other origins are the slots of losses.
_DATA = -1


def _wants_gradient() -> bool:
    # A custom autograd.Function turns off both kinds of autograd while its forward runs, where
    # no_grad() turns off one. The device differentiates that forward like any other code.
    in_custom_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch.is_grad_enabled() or in_custom_function


class Recorder(TorchDispatchMode):
    """Builds a ``Graph`` while forward runs once on sample data."""

    def __init__(self, auto_stage: AutoStage) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self._auto_stage = auto_stage
        self._slots: dict[int, int] = {}
        self._tensors: list[torch.Tensor] = []
        # Tensors and storages are told apart by address, so none may be freed while recording.
        self._adopted: list[torch.Tensor] = []
        self._storages: dict[int, int] = {}
        self._origins: dict[int, set[int]] = {}
        self._final_losses: set[int] = set()
        self._stages: dict[Hashable, int] = {}
        self._block = Block(stage=0, ipu=0)
        self._segment = 0
        self._draws = 0
        self._label = ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports dynamo, which takes longer than compiling.

    def add_source(self, tensor: torch.Tensor) -> int:
        """Give a slot to an input or a weight."""
        slot = self.slot_of(tensor, new=True)
        self._origins_of(slot).add(_DATA)
        return slot

    def slot_of(self, tensor: torch.Tensor, new: bool = False) -> int:
        """Return a tensor's slot. One that was never seen and is not ``new`` becomes a constant."""
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        slot = self._slots[id(tensor)] = len(self._tensors)
        if not new:
            if tensor.requires_grad:
                raise Error("Forward uses a trainable tensor that is not a parameter of the model")
            self._adopted.append(tensor)
            self.graph.constants[slot] = tensor.to(device_dtype(tensor.dtype), copy=True)
            tensor = self.graph.constants[slot].clone()
            self._slots[id(tensor)] = slot
        self._tensors.append(tensor)
        storage = self._storages.setdefault(tensor.untyped_storage()._cdata, len(self._storages))
        self.graph.values.append(Value(tuple(tensor.shape), tensor.dtype, storage))
        return slot

    def _origins_of(self, slot: int) -> set[int]:
        return self._origins.setdefault(self.graph.values[slot].storage, set())

    def refuse_if_data(self, tensors: Any, action: str) -> None:
        """Raise if Python would get to see values that exist only on the device."""
        slots = [self._slots[id(t)] for t in tensors_in(tensors) if id(t) in self._slots]
        if any(_DATA in self._origins_of(slot) for slot in slots):
            raise Error(f"{action} depends on values that a static graph does not have yet")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func._schema.name.startswith("profiler::"):
            return func(*args, **(kwargs or {}))
        kwargs = _kernels.device_kwargs(func, kwargs or {})
        _kernels.check_supported(func, args, kwargs)
        reads = [self.slot_of(tensor) for tensor in tensors_in((args, kwargs))]
        args, kwargs = map_leaves(lambda t: self._tensors[self.slot_of(t)], (args, kwargs))
        if _kernels.has_tag(func, "data_dependent_output"):
            self.refuse_if_data(args, "Reading a tensor in Python, as item() or bool() does,")
        if _kernels.shape_follows_data(func, args):
            deciding = args[1] if func is torch.ops.aten.index.Tensor else args
            self.refuse_if_data(deciding, f"The shape of the result of {func}")
        if func is torch.ops.aten.lift_fresh.default:
            return args[0]

        kernel = _kernels.select_kernel(func, args, kwargs)
        result = kernel(*args, **kwargs)
        outputs = [self.slot_of(tensor, new=True) for tensor in tensors_in(result)]
        written = [
            self.slot_of(args[key] if isinstance(key, int) else kwargs[key])
            for key in _kernels.written_arguments(func, args, kwargs)
        ]
        origins = {origin for slot in reads for origin in self._origins_of(slot)}
        draw = None
        if _kernels.has_tag(func, "nondeterministic_seeded"):
            draw, self._draws = self._draws, self._draws + 1
            origins.add(_DATA)
        for slot in outputs + written:
            self._origins_of(slot).update(origins)
        args, kwargs = map_leaves(lambda t: Slot(self.slot_of(t)), (args, kwargs))
        self.graph.nodes.append(
            Node(
                name=str(func),
                kernel=kernel,
                args=args,
                kwargs=kwargs,
                reads=reads,
                outputs=outputs,
                writes=[self.graph.values[slot].storage for slot in written],
                block=self._block,
                segment=self._segment,
                differentiable=_wants_gradient(),
                draw=draw,
                label=self._label,
            )
        )
        return result

    @contextlib.contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """Name the operations recorded inside, for the IR."""
        self._label = label
        try:
            yield
        finally:
            self._label = ""

    def begin_block(self, block_id: Hashable, ipu: int | None) -> None:
        """Place the operations that follow. A block that runs again keeps its stage."""
        stage = len(self._stages) + 1
        if self._auto_stage is AutoStage.SameAsIpu:
            require(ipu is not None, "With AutoStage.SameAsIpu every block needs an ipu_id")
            stage = ipu or 0
        stage = self._stages.setdefault(block_id, stage)
        block = Block(stage, stage if ipu is None else ipu)
        if block.ipu != self._block.ipu:
            self.checkpoint()
        self._block = block
        self.graph.blocks.append(block)

    def checkpoint(self) -> None:
        """End the run of operations that is recomputed together."""
        self._segment += 1

    def mark_loss(self, tensor: torch.Tensor) -> None:
        """Note a loss, which replaces the losses it was computed from."""
        with self.labelled("IdentityLoss"):
            loss = self.slot_of(tensor.clone())  # Safe from later in-place changes.
        origins = self._origins_of(self.slot_of(tensor))
        self._final_losses = (self._final_losses - origins) | {loss}
        origins.add(loss)

    def final_loss(self) -> int:
        """Return the slot of the one loss that training differentiates."""
        if len(self._final_losses) != 1:
            raise Error(
                f"Training needs exactly one final loss, but forward has {len(self._final_losses)}"
                ": pass the total to identity_loss"
            )
        (loss,) = self._final_losses
        if self._tensors[loss].numel() != 1:
            raise Error(
                f"The loss must have one element, not shape {self.graph.values[loss].shape}"
            )
        return loss
