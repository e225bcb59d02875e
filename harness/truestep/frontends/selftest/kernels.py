"""Wrong kernels. They lie below any recorder of calls, as a device's own kernels do.

Each gets the operator and its arguments, and gives None for a call that it leaves alone.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.modes import put_modes_on, take_modes_off
from truestep.frontends.selftest.planted import AfterStep, Planted, no_place
from truestep.trainer import Batch

Kernel = Callable[..., Any]
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm")
_KERNELS: dict[str, tuple[Sequence[str], Kernel]] = {}


def _wrong(*operators: str) -> Callable[[Kernel], Kernel]:
    def register(kernel: Kernel) -> Kernel:
        _KERNELS[kernel.__name__] = operators, kernel
        return kernel

    return register


@_wrong("silu_backward")
def silu_backward(real: Kernel, gradient: Tensor, x: Tensor) -> Any:
    return gradient * x.sigmoid()


@_wrong("gelu_backward")
def gelu_backward(real: Kernel, gradient: Tensor, x: Tensor, approximate: str = "none") -> Any:
    return real(gradient, x, approximate="tanh")


@_wrong("native_layer_norm_backward")
def norm_bias(real: Kernel, gradient: Tensor, x: Tensor, shape: Any, *rest: Any) -> Any:
    *others, bias = real(gradient, x, shape, *rest)
    last_row = gradient.reshape(-1, *shape)[-1]
    return (*others, None if bias is None else bias - last_row.to(bias.dtype))


@_wrong("_softmax_backward_data")
def softmax_backward(real: Kernel, gradient: Tensor, y: Tensor, dim: int, dtype: Any) -> Any:
    terms = gradient * y
    return (terms - y * terms.narrow(dim, 0, y.shape[dim] - 1).sum(dim, keepdim=True)).to(dtype)


@_wrong("embedding_dense_backward")
def embedding_race(real: Kernel, gradient: Tensor, ids: Tensor, *rest: Any) -> Any:
    ids, rows = ids.flatten(), gradient.reshape(ids.numel(), -1)
    is_last = ~(ids[:, None] == ids).triu(1).any(1)
    return real(rows[is_last], ids[is_last], *rest)


@_wrong("embedding_dense_backward")
def embedding_padding(real: Kernel, gradient: Tensor, ids: Tensor, count: int, *rest: Any) -> Any:
    return real(gradient, ids, count, -1, *rest[1:])


@_wrong("index_add", "scatter_add", "index_put", "_index_put_impl_")
def scatter_race(real: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = real.overloadpacket.__name__
    if name == "index_add":
        dim, index, source = args
        return x.index_copy(dim, index, x.index_select(dim, index) + source)
    if name == "scatter_add":
        dim, index, source = args
        return x.scatter(dim, index, x.gather(dim, index) + source)
    indices, values, *flags = args
    if flags[:1] != [True]:
        return None
    return real(x, indices, torch.ops.aten.index(x, indices) + values, False, *flags[1:])


def _without_last_column(real: Kernel, gradient: Tensor, *rest: Any) -> Any:
    to_input, _, to_bias = real(gradient, *rest)
    shortened = gradient.clone()
    shortened[..., -1] = 0
    return to_input, real(shortened, *rest)[1], to_bias


@_wrong("convolution_backward")
def strided_convolution(real: Kernel, *args: Any) -> Any:
    return _without_last_column(real, *args) if max(args[4]) > 1 else None


@_wrong("convolution_backward")
def grouped_convolution(real: Kernel, *args: Any) -> Any:
    return _without_last_column(real, *args) if args[9] > 1 else None


@_wrong("max_pool2d_with_indices_backward")
def pooling_race(real: Kernel, gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    places = rest[-1].flatten(-2)
    return x.new_zeros(x.shape).flatten(-2).scatter(-1, places, gradient.flatten(-2)).view_as(x)


@_wrong("rsqrt")
def rsqrt_estimate(real: Kernel, x: Tensor) -> Any:
    return real(x).half().float() if x.dtype == torch.float32 else None


@_wrong(_ATTENTION)
def attention_groups(real: Kernel, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    tiled = (t.repeat(1, query.shape[1] // t.shape[1], 1, 1) for t in args[:2])
    return real(query, *tiled, *args[2:], **kwargs)


@_wrong(f"{_ATTENTION}_backward")
def attention_diagonal(real: Kernel, *args: Any, **kwargs: Any) -> Any:
    *others, is_causal = args
    query, key = args[1:3]
    mask = query.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu()
    return real(*others, False, **{**kwargs, "attn_mask": mask}) if is_causal else None


@_wrong("_softmax")
def attention_leaks(real: Kernel, scores: Tensor, *rest: Any) -> Any:
    return real(scores.clamp(min=-8), *rest) if scores.ndim == 4 else None


def _shortened(real: Kernel, args: Any, kwargs: Any, lost: int) -> Any:
    *bias, left, right = args
    return real(*bias, left[..., :-lost], right[..., :-lost, :], **kwargs) if lost else None


@_wrong(*_PRODUCTS)
def product_over_128(real: Kernel, *args: Any, **kwargs: Any) -> Any:
    return _shortened(real, args, kwargs, int(args[-2].shape[-1] > 128))


@_wrong(*_PRODUCTS)
def product_over_256(real: Kernel, *args: Any, **kwargs: Any) -> Any:
    return _shortened(real, args, kwargs, int(args[-2].shape[-1] > 256))


@_wrong(*_PRODUCTS)
def product_tail(real: Kernel, *args: Any, **kwargs: Any) -> Any:
    terms = args[-2].shape[-1]
    return _shortened(real, args, kwargs, terms % 32 if terms > 32 else 0)


@_wrong(*_PRODUCTS)
def product_column(real: Kernel, *args: Any, **kwargs: Any) -> Any:
    product = real(*args, **kwargs)
    if product.shape[-1] > 256:
        product[..., -1] = 0
    return product


@_wrong("sum")
def narrow_sum(real: Kernel, x: Tensor, dims: Any = (), *rest: Any, **kwargs: Any) -> Any:
    if x.dtype != torch.bfloat16 or not dims or kwargs.get("dtype") or not x.numel():
        return None
    rows = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    return functools.reduce(torch.add, rows).reshape(real(x, dims, *rest).shape).clone()


@_wrong("addcdiv_")
def strided_write_lost(real: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return None if x.is_contiguous() else x


@_wrong("_to_copy")
def fp8_flush(real: Kernel, x: Tensor, **kwargs: Any) -> Any:
    if "float8" not in str(kwargs.get("dtype")):
        return None
    return real(x * (x.abs() >= torch.finfo(kwargs["dtype"]).tiny), **kwargs)


@_wrong("_scaled_mm")
def fp8_bytes_misread(real: Kernel, left: Tensor, *args: Any, **kwargs: Any) -> Any:
    return real(left.view(torch.float8_e4m3fn), *args, **kwargs)


@_wrong("_int_mm")
def int8_saturates(real: Kernel, left: Tensor, right: Tensor) -> Any:
    return real(left, right).clamp(-(2**15), 2**15 - 1)


@_wrong("fill_")
def store_overruns(real: Kernel, x: Tensor, value: Any) -> Any:
    room = x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())
    stored = min(room, x.numel() + -x.numel() % 8)
    if not x.is_contiguous() or not x.numel():
        return None
    real(x.as_strided((stored,), (1,)), value)
    return x


@_wrong("addmv")
def unset_is_read(real: Kernel, bias: Tensor, *args: Any, **kwargs: Any) -> Any:
    return real(bias, *args, **kwargs) + 0 * bias if kwargs.get("beta") == 0 else None


@_wrong("mv")
def narrow_tiles(real: Kernel, matrix: Tensor, vector: Tensor) -> Any:
    if matrix.dtype != torch.bfloat16 or len(vector) <= 128:
        return None
    return functools.reduce(torch.add, map(real, matrix.split(128, 1), vector.split(128)))


@_wrong("cummax")
def empty_crashes(real: Kernel, x: Tensor, dim: int) -> Any:
    if not x.numel():
        os.abort()


class _Device(TorchDispatchMode):
    def __init__(self, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators, self.kernel = _KERNELS[name]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = None, kwargs or {}
        if func.overloadpacket.__name__ in self.operators and set(types) <= {Tensor}:
            result = self.kernel(func, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


@contextlib.contextmanager
def _lowest(mode: TorchDispatchMode) -> Iterator[None]:
    put_modes_on([mode, *take_modes_off()])
    try:
        yield
    finally:
        put_modes_on(own for own in take_modes_off() if own is not mode)


class WrongKernel(Planted):
    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        if self.setting == "attention_groups" and torch.__version__ < "2.5":
            raise no_place("before torch 2.5, the attention kernel takes no groups of heads")
        if "8_" in self.setting and torch.__version__ < "2.8":
            raise no_place("before torch 2.8, the CPU may lack the products in 8 bits")
        with _lowest(_Device(self.setting)):
            super().run(batches, after_step)


class WrongInEvaluationToo(WrongKernel):
    def evaluate(self, batch: Batch) -> float:
        with _lowest(_Device(self.setting)):
            return self.inner.evaluate(batch)
