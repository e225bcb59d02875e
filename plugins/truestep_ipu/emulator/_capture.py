"""Runs forward in Python, once, with stand-ins for the module's weights."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode

from ._batching import Call, map_leaves, micro_batch, tensors_in, to_device
from ._coverage import check_covered
from ._graph import Graph, Slot
from ._options import Settings
from ._recorder import Recorder
from ._types import Error

_LOSSES = {
    getattr(torch.nn.functional, name)
    for name in dir(torch.nn.functional)
    if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
}
_HOST_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}

_recorders: list[Recorder] = []


def active_recorder() -> Recorder | None:
    """Return the recorder of the compilation in progress."""
    return _recorders[-1] if _recorders else None


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    # The CPU's version reads the values to validate them; the device's does not.
    if num_classes < 0:
        raise Error("one_hot needs num_classes in a static graph")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()


def _moves(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Say whether the call names a device. Here that is the CPU, so it leaves no other trace."""
    if func not in (torch.Tensor.to, torch.Tensor.type_as, torch.as_tensor):
        return False
    others = (*args[1:], *kwargs.values())
    return any(isinstance(other, (torch.device, torch.Tensor, str)) for other in others)


class _FunctionWatcher(TorchFunctionMode):
    """Sees the calls that leave no trace of their own among the aten operations."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _HOST_READS:
            self._recorder.refuse_if_on_device(args, f"{func.__name__}()")
        if func is torch.nn.functional.one_hot:
            func = _one_hot
        result = func(*args, **(kwargs or {}))
        if _moves(func, args, kwargs or {}):
            result = self._recorder.moved(result)
        if func in _LOSSES:
            self._recorder.mark_loss(result)
        return result


def named_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers. A tied one goes by its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@contextlib.contextmanager
def _substituted(module: torch.nn.Module, stand_ins: dict[int, torch.Tensor]) -> Iterator[None]:
    """Put the stand-ins in the module, and check that forward leaves them there."""
    places: list[tuple[str, dict[str, Any], str, torch.Tensor]] = [
        (f"{prefix}.{name}".lstrip("."), table, name, tensor)
        for prefix, layer in module.named_modules()
        for table in (layer._parameters, layer._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    for _, table, name, tensor in places:
        table[name] = stand_ins[id(tensor)]
    try:
        yield
        for path, table, name, tensor in places:
            if table.get(name) is not stand_ins[id(tensor)]:
                raise Error(f"Forward rebinds {path}: change it in place, with copy_()")
    finally:
        for _, table, name, tensor in places:
            table[name] = tensor


@contextlib.contextmanager
def _announced(recorder: Recorder) -> Iterator[None]:
    """Let the model know that it is being compiled."""
    # transformers 5 branches on the attention mask's values unless torch.compiler.is_compiling().
    # torch 2.0 has no such flag, and the transformers that run on it do not need one.
    flags = vars(torch.compiler) if hasattr(torch, "compiler") else {}
    was_compiling = flags.get("_is_compiling_flag", False)
    flags["_is_compiling_flag"] = True
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.pop()
        flags["_is_compiling_flag"] = was_compiling


def capture(module: torch.nn.Module, call: Call, settings: Settings, training: bool) -> Graph:
    """Record forward on the first micro-batch, leaving the module's weights as they are."""
    recorder = Recorder(settings.auto_stage)
    graph = recorder.graph
    stand_ins: dict[int, torch.Tensor] = {}
    for name, weight in named_weights(module).items():
        if weight.dtype == torch.bfloat16:
            raise Error(f"{name} is bfloat16, which the IPU has no arithmetic for")
        stand_in, slots = to_device(weight), graph.buffers
        if isinstance(weight, torch.nn.Parameter):
            stand_in, slots = torch.nn.Parameter(stand_in, weight.requires_grad), graph.parameters
        stand_ins[id(weight)] = stand_in
        if weight.is_floating_point():
            slots[name] = recorder.add_source(stand_in)
        else:
            recorder.slot_of(stand_in)  # PopART has no integer variables, so this is a constant.
    inputs = micro_batch(list(call.tensors.values()), 0, settings.micro_batches)
    graph.inputs = [recorder.add_source(tensor) for tensor in inputs]
    args, kwargs = call.with_tensors(inputs)

    watcher = _FunctionWatcher(recorder)
    with _substituted(module, stand_ins), _announced(recorder), watcher, recorder:
        result = module(*args, **kwargs)

    graph.outputs = [recorder.slot_of(tensor) for tensor in tensors_in(result)]
    graph.result = map_leaves(lambda tensor: Slot(recorder.slot_of(tensor)), result)
    graph.loss = recorder.final_loss() if training else None
    graph.drop_unused_nodes()
    check_covered(graph)
    return graph
