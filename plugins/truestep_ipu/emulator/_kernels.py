"""How the device treats single operations: which it refuses, alters or runs in float16."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ._batching import device_dtype, map_leaves, tensors_in
from ._types import Error

# These move or convert values without arithmetic, so they need no wider type.
_COPIES = {"_to_copy", "_unsafe_view", "clone", "copy_", "empty_like"}
_NORMS = {"native_batch_norm", "native_layer_norm", "native_group_norm"}


def _short_name(op: Any) -> str:
    return str(op._schema.name.partition("::")[2])


def _by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op._schema.arguments]
    return {**dict(zip(names, args)), **kwargs}


def has_tag(op: Any, tag: str) -> bool:
    """Say whether torch marks the operation with ``tag``."""
    return getattr(torch.Tag, tag) in op.tags


def check_supported(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse what PopTorch cannot compile, whatever the data."""
    name, given = _short_name(op), _by_name(op, args, kwargs)
    if not op._schema.name.startswith("aten::"):
        raise Error(f"Unsupported operation {op}: only aten operations compile")
    if name in ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"):
        for size, parts in zip(reversed(args[0].shape), reversed(args[1])):
            if size % parts:
                raise Error(f"Adaptive pooling from {size} to {parts} is unsupported")
    if name in ("nll_loss_forward", "nll_loss2d_forward") and given["weight"] is not None:
        raise Error("Class weights are unsupported in cross-entropy and NLL losses")
    if name == "embedding" and (given.get("sparse") or given.get("scale_grad_by_freq")):
        raise Error("Embeddings with sparse or scale_grad_by_freq are unsupported")


def shape_follows_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Say whether the shape of the result depends on the values of the arguments."""
    if _short_name(op) == "repeat_interleave":
        return kwargs.get("output_size") is None
    if _short_name(op) == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return has_tag(op, "dynamic_output_shape") or _short_name(op).startswith(("unique", "_unique"))


def device_args(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments that the device heeds. Average pooling drops ``divisor_override``."""
    return args[:6] if _short_name(op) in ("avg_pool2d", "avg_pool3d") else args


def number_operands(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | str]:
    """Return the positions and keywords of the Python numbers that stand for tensors."""
    given = _by_name(op, args, kwargs)
    return [
        argument.name if argument.name in kwargs else position
        for position, argument in enumerate(op._schema.arguments)
        if str(argument.type) in ("Tensor", "number", "Optional[number]")
        and isinstance(given.get(argument.name), (int, float))
    ]


def device_kwargs(op: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments as the device takes them."""
    kwargs = dict(kwargs)
    if _short_name(op) in ("gelu", "gelu_"):
        kwargs["approximate"] = "tanh"
    if kwargs.get("dtype") is not None:
        kwargs["dtype"] = device_dtype(kwargs["dtype"])
    if "generator" in kwargs:
        kwargs["generator"] = None  # A host generator cannot reach the device.
    return kwargs


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | str]:
    """Return the positions and keywords of the arguments that the operation changes."""
    names = [argument.name for argument in op._schema.arguments]
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    given = _by_name(op, args, kwargs)
    if _short_name(op) == "native_batch_norm" and given["training"]:
        written += ["running_mean", "running_var"]  # Its schema does not admit to this.
    present = [name for name in written if isinstance(given.get(name), torch.Tensor)]
    return [name if name in kwargs else names.index(name) for name in present]


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


class _Float16Kernel:
    """Computes in float32 and rounds the results. Autograd rounds the gradients at the same casts.

    CPU support for float16 differs between torch versions, so torch's own is never used.
    """

    def __init__(self, op: Any, written: list[int | str], rounds: bool) -> None:
        self._op = op
        self._written = written
        self._rounds = rounds

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wide_args, wide_kwargs = map_leaves(_widen, args), map_leaves(_widen, kwargs)
        if kwargs.get("dtype") == torch.float16:
            wide_kwargs["dtype"] = torch.float32
        result = self._op(*wide_args, **wide_kwargs)
        originals = {}
        for key in self._written:
            original: torch.Tensor = args[key] if isinstance(key, int) else kwargs[key]
            wide = wide_args[key] if isinstance(key, int) else wide_kwargs[key]
            originals[id(wide)] = original if wide is original else original.copy_(wide)

        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            return tensor.half() if self._rounds and tensor.dtype == torch.float32 else tensor

        return map_leaves(narrow, result)


def select_kernel(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Return what to call for this operation on arguments of these types."""
    name = _short_name(op)
    floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
    dtypes = [kwargs.get("dtype"), *(tensor.dtype for tensor in floats)]
    is_view = has_tag(op, "inplace_view") or any(
        result.alias_info and not result.alias_info.is_write for result in op._schema.returns
    )
    if torch.float16 not in dtypes or is_view or name in _COPIES:
        kernel: Callable[..., Any] = op
        return kernel
    if kwargs.get("dtype") is not None:
        rounds = kwargs["dtype"] == torch.float16
    elif name in _NORMS:
        rounds = floats[0].dtype == torch.float16
    else:
        # As in torch's type promotion, a 0-d tensor counts only if all of them are 0-d.
        deciding = [tensor for tensor in floats if tensor.dim()] or floats
        rounds = all(tensor.dtype == torch.float16 for tensor in deciding)
    return _Float16Kernel(op, written_arguments(op, args, kwargs), rounds)
