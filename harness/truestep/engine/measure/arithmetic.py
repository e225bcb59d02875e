"""Making the CPU compute as a target declares that it does."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from truestep.numerics import Numerics
from truestep.toolkit import DTYPES

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_WITH_BIAS = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.baddbmm)


class TanhGelu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.gelu or func is torch.ops.aten.gelu.default:
            kwargs = {**(kwargs or {}), "approximate": "tanh"}
        return func(*args, **(kwargs or {}))


def round_to_tf32(value: Any, cuts: bool = False) -> Any:
    """Keep 10 bits of a float32 tensor's mantissa. Some kernels round the rest, and some cut it."""
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    half = 0 if cuts else 0x1000
    return ((value.contiguous().view(torch.int32) + half) & ~0x1FFF).view(torch.float32)


class Tf32Products(TorchDispatchMode):
    def __init__(self, cuts: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._narrow = functools.partial(round_to_tf32, cuts=cuts)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _PRODUCTS:
            args = tree_map(self._narrow, args)
        return func(*args, **(kwargs or {}))


class HalfProducts(TorchDispatchMode):
    """Stands in for float16 autocast where the CPU has none: products take and give float16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        return tree_map(_round_to_half, func(*tree_map(_round_to_half, args), **(kwargs or {})))


class HalfBiases(TorchFunctionMode):
    """Narrows a product's bias as autocast does, which rounds its gradient, a plain sum."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITH_BIAS:
            args, kwargs = tree_map(_round_to_half, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _round_to_half(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.dtype == torch.float32
    return value.half().float() if is_float else value


class HalfThroughFloat(TorchDispatchMode):
    """Where the CPU has no float16 kernel, compute in float32 and round the outputs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "Half" not in str(error):
                raise
        wide_args = tree_map(functools.partial(_cast, torch.float16, torch.float32), args)
        output = func(*wide_args, **(kwargs or {}))
        for narrow, wide in zip(tree_flatten(args)[0], tree_flatten(wide_args)[0]):
            if (
                isinstance(wide, Tensor)
                and narrow is not wide
                and not torch.equal(narrow.float(), wide)
            ):
                narrow.data.copy_(wide)  # the operation wrote to it, as to running statistics
        return tree_map(functools.partial(_cast, torch.float32, torch.float16), output)


class RoundedSoftmaxSums(TorchDispatchMode):
    """Softmax's backward pass as fused attention has it, which gets the sum of `gradient * output`
    from other numbers. Where a row has one key, the terms then cancel only up to rounding.
    """

    def __init__(self, rounding: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rounding, self._generator = rounding, torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten._softmax_backward_data.default:
            return result
        gradient, output, dim = args[:3]
        sums = (gradient * output).sum(dim, keepdim=True)
        signs = 2 * torch.rand(sums.shape, generator=self._generator) - 1
        return result + (output * sums * signs * self._rounding).to(result.dtype)


def _cast(source: torch.dtype, to: torch.dtype, value: Any) -> Any:
    if value is source:
        return to
    return value.to(to) if isinstance(value, Tensor) and value.dtype == source else value


@functools.lru_cache(maxsize=None)
def _has_half_kernels() -> bool:
    ones = torch.ones(2, 2, dtype=torch.float16)
    try:
        F.layer_norm(ones @ ones, (2,))
    except RuntimeError:
        return False
    return True


def _lacks_autocast(numerics: Numerics) -> bool:
    # Asked for float16, an older torch only warns and computes in float32.
    return numerics.autocast and numerics.compute == "fp16" and torch.__version__ < "2.3"


@contextlib.contextmanager
def twin_kernels(numerics: Numerics) -> Iterator[None]:
    """Put a target's declared kernels in force, for a twin's forward and backward passes."""
    with contextlib.ExitStack() as stack:
        if numerics.tf32:
            stack.enter_context(Tf32Products())
        if _lacks_autocast(numerics):
            stack.enter_context(HalfProducts())
        elif numerics.compute == "fp16" and not _has_half_kernels():
            stack.enter_context(HalfThroughFloat())
        yield


@contextlib.contextmanager
def forward_rules(numerics: Numerics, is_twin: bool) -> Iterator[None]:
    """Put a target's declared GELU, and a twin's autocast, in force for a forward pass."""
    with contextlib.ExitStack() as stack:
        if numerics.tanh_gelu:
            stack.enter_context(TanhGelu())
        if is_twin and _lacks_autocast(numerics):
            stack.enter_context(HalfBiases())
        elif is_twin and numerics.autocast:
            stack.enter_context(torch.autocast("cpu", DTYPES[numerics.compute]))
        yield


def round_for_storage(tensor: Tensor, numerics: Numerics, generator: torch.Generator) -> Tensor:
    dtype = DTYPES[numerics.storage]
    if numerics.stochastic_rounding and dtype != torch.float32:
        info = torch.finfo(dtype)
        gap = torch.exp2(tensor.abs().clamp(min=info.tiny).log2().floor()) * info.eps
        tensor = tensor + gap * (torch.rand(tensor.shape, generator=generator) - 0.5)
    return tensor.to(dtype)
