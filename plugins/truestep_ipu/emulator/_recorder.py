"""Records the aten operations that forward runs, below autograd."""

from __future__ import annotations

import contextlib
from typing import Any, Hashable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _coverage, _kernels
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
        if not tensor.numel():
            raise Error(f"Zero-sized tensors are unsupported (got shape {list(tensor.shape)})")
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

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor on the device, where one from the host becomes a constant."""
        if id(tensor) in self._slots:
            return tensor
        constant: torch.Tensor = torch.ops.aten.lift_fresh.default(tensor.clone())
        return constant

    def _origins_of(self, slot: int) -> set[int]:
        return self._origins.setdefault(self.graph.values[slot].storage, set())

    def refuse_if_on_device(self, tensors: Any, action: str) -> None:
        """Raise if Python would get to see values on the device. Even constants have none yet."""
        if any(id(tensor) in self._slots for tensor in tensors_in(tensors)):
            raise Error(f"{action} depends on values that a static graph does not have yet")

    def _stays_on_host(self, func: Any, tensors: list[torch.Tensor]) -> bool:
        """A tensor that is neither a weight nor made by forward is the host's until it is moved."""
        host = [t for t in tensors if id(t) not in self._slots and not t.requires_grad]
        if not host or func is torch.ops.aten.lift_fresh.default:
            return False
        if len(host) == len(tensors):
            return True
        # A tensor without dimensions may be a number that torch has wrapped.
        for tensor in host if func is not torch.ops.aten.copy_.default else ():
            if tensor.dim():
                raise Error(
                    f"Expected an IPU tensor, but {func} got one of shape {tuple(tensor.shape)} "
                    "on the CPU: register it as a buffer, or move it with to(x.device)"
                )
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_marker = func._schema.name.startswith("profiler::")
        if is_marker or self._stays_on_host(func, tensors_in((args, kwargs))):
            return func(*args, **(kwargs or {}))
        args, kwargs = _kernels.device_args(func, args), _kernels.device_kwargs(func, kwargs or {})
        _kernels.check_supported(func, args, kwargs)
        reads = [self.slot_of(tensor) for tensor in tensors_in((args, kwargs))]
        args, kwargs = map_leaves(lambda t: self._tensors[self.slot_of(t)], (args, kwargs))
        if _kernels.has_tag(func, "data_dependent_output"):
            self.refuse_if_on_device(args, "Reading a tensor in Python, as item() or bool() does,")
        if _kernels.shape_follows_values(func, args, kwargs):
            self.refuse_if_on_device(args, f"The shape of the result of {func}")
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
                compiles=_DATA not in origins or _coverage.has_handler(func),
                numbers=_kernels.number_operands(func, args, kwargs),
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
