"""Common operators that none of the built-in models calls, each tried forward and backward.

Only the operator check looks at the results. A stop that the device refuses is passed over, and
the log of calls says so.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Dict, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS, COLUMNS = 17, 263
IMAGES = (2, 6, 19, 21)
Stops = Dict[str, Callable[..., Any]]
_REFUSALS = (RuntimeError, TypeError, ValueError, AttributeError)
"""A device may lack a kernel, and an older torch a function or an argument."""

_ACTIVATIONS = "elu leaky_relu mish softplus hardswish hardsigmoid hardtanh logsigmoid relu silu"
_OF_ANY = "sigmoid tanh erf exp expm1 sin cos atan abs neg sign floor round trunc"
_OF_POSITIVES = "log log2 log1p sqrt rsqrt reciprocal"
_OF_TWO = "add sub mul div maximum minimum atan2 gt le eq"
_ALONG = "sum mean var std amax amin max min argmax argmin logsumexp cumsum softmax log_softmax"
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits"


def _each(owner: Any, names: str, *arguments: Any) -> list[Any]:
    return [getattr(owner, name)(*arguments) for name in names.split()]


def _in_place(x: Tensor, y: Tensor, ids: Tensor) -> None:
    """On columns of a wider tensor, since some kernels write only to a contiguous copy."""
    wide, positive = torch.stack([x, y], -1), y.abs() + 0.5
    own = wide[..., 0]
    own.add_(y, alpha=0.3).sub_(y).mul_(y).div_(positive).lerp_(y, 0.1)
    own.addcmul_(x, y, value=0.7).addcdiv_(x, positive, value=-0.3).clamp_(-2, 2)
    own.masked_fill_(y > 1, 0.5).relu_().sqrt_().copy_(y).index_add_(1, ids[0], x)
    own.scatter_add_(1, ids, x).zero_().fill_(0.3)
    torch.add(x, y, alpha=2, out=own), torch.mul(x, y, out=own), torch.exp(x, out=own)
    square = torch.mm(x, y.t(), out=x.new_ones(ROWS, ROWS))
    square.addmm_(y, x.t(), beta=0.5, alpha=0.25)
    torch.sum(x, 1, out=x.new_ones(ROWS)), torch.cat([x, y], out=x.new_ones(2 * ROWS, COLUMNS))


ON_MATRICES: Stops = {
    "activations": lambda x, y, ids: [*_each(F, _ACTIVATIONS, 2 * x), F.glu(x[:, 1:])],
    "GELU": lambda x, y, ids: [F.gelu(x), F.gelu(y, approximate="tanh")],
    "elementwise functions": lambda x, y, ids: [
        *(*_each(torch, _OF_ANY, x), *_each(torch, _OF_POSITIVES, y.abs() + 0.1)),
        *(x**3, y.abs() ** 0.7, x.clamp(-1, 0.5), 1 - x, torch.where(x > 0, x, y)),
    ],
    "arithmetic on strided rows": lambda x, y, ids: _each(torch, _OF_TWO, x.t(), y[0, :, None] + 5),
    "casts": lambda x, y, ids: [x.bfloat16(), x.half(), x.float(), (9 * x).long(), ids.to(x.dtype)],
    "reductions of rows": lambda x, y, ids: [*_each(torch, _ALONG, x, 1), x.norm(dim=1), x.max()],
    "reductions of columns": lambda x, y, ids: [*_each(x, "sum mean max softmax", 0), y.norm()],
    "sorting": lambda x, y, ids: [x.sort(), y.topk(7), x.topk(3, 0, False), ids.sort(stable=True)],
    "whole numbers": lambda x, y, ids: [
        *(ids // 7, ids % 7, ids * ids, ids.cumsum(1), ids.sum(), ids.flatten().bincount()),
        *((x > 0).any(0), (x > -2).all(1), (x > 2).nonzero(), (x > 0) & ~(y > 0), x.isfinite()),
    ],
    "indexing": lambda x, y, ids: [
        *(x.gather(1, ids), x.index_select(1, ids[0]), x[ids[:, 0] % ROWS], x[y > 0]),
        *(x.scatter_add(1, ids, y), x.index_add(1, ids[0], y), x.scatter(1, ids[:, :1], y)),
        *(x.index_put((ids[:, 0] % ROWS,), y, True), F.embedding(ids[:2], x.t(), padding_idx=3)),
    ],
    "moving elements": lambda x, y, ids: [
        *(x.tril(), x.triu(2), x.flip(1), x.roll(5, 1), x.repeat(2, 1), torch.stack([x, y], 1)),
        *(x.t().contiguous(), x.masked_fill(y > 0, -3), x[1::2, 3:], x[4], torch.cat([x, y], 1)),
    ],
    "products": lambda x, y, ids: [
        *(x @ y.t(), x.t() @ y, x @ y[0], x[0] @ y[0], torch.addmm(y[:, 0], x, y.t(), beta=0.5)),
        torch.baddbmm(y[:, None], x[:, None, :5], torch.stack([x, y, x, y, y], 1), alpha=0.3),
    ],
    "LayerNorm": lambda x, y, ids: F.layer_norm(x, [COLUMNS], y[0], y[1]),
    "RMSNorm": lambda x, y, ids: F.rms_norm(x, [COLUMNS], y[0], 1e-6),
    "losses": lambda x, y, ids: [
        *_each(F, _LOSSES, x, y.detach().sigmoid()),
        F.cross_entropy(x, ids[:, 0], y[0].detach().abs(), ignore_index=3, label_smoothing=0.1),
    ],
    "dropout": lambda x, y, ids: torch.native_dropout(x, 0.3, True),
    "writes in place": lambda x, y, ids: _in_place(x.detach(), y.detach(), ids),
}


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_full(IMAGES[1:2], 0.1), x.new_full(IMAGES[1:2], 0.8)


ON_IMAGES: Stops = {
    "convolutions": lambda x, w: [
        *(F.conv2d(x, w, w[0, :, 0, 0], padding=2, dilation=2), F.conv1d(x.flatten(2), w[:, :, 0])),
        *(F.conv2d(x, w[:, :1], padding=1, groups=6), F.conv_transpose2d(x[..., :9], w, stride=2)),
        F.conv2d(x.contiguous(memory_format=torch.channels_last), w, padding=1),
    ],
    "BatchNorm": lambda x, w: [
        F.batch_norm(x, *_statistics(x), w[0, :, 0, 0], w[1, :, 0, 0], training=is_training)
        for is_training in (True, False)
    ],
    "GroupNorm": lambda x, w: F.group_norm(x, 3, w[0, :, 0, 0], w[1, :, 0, 0]),
    "pooling": lambda x, w: [
        *(F.max_pool2d(x, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        *(F.adaptive_avg_pool2d(x, (18, 19)), F.adaptive_max_pool2d(x, (5, 7))),
    ],
    "resizing": lambda x, w: [
        F.interpolate(x, (23, 22), mode=mode) for mode in ("nearest", "bilinear", "bicubic")
    ],
    "padding": lambda x, w: [
        F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate")
    ],
    "attention": lambda x, w: F.scaled_dot_product_attention(
        *(part[..., :16].repeat(1, 1, 2, 1) for part in (x, x.flip(1), x.flip(2)))
    ),
}

_OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "AdamW": (torch.optim.AdamW, {"weight_decay": 0.1}),
    "Adam": (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    "SGD": (torch.optim.SGD, {"weight_decay": 0.1, "momentum": 0.9, "nesterov": True}),
}


def _optimize(kind: Any, options: dict[str, Any], draw: Callable[..., Tensor]) -> None:
    weights = [draw(ROWS, COLUMNS), draw(7, 5).t()]
    optimizer = kind(weights, lr=0.1, **options)
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.empty_like(weight).copy_(draw(*weight.shape))
        torch.nn.utils.clip_grad_norm_(weights, 30.0, foreach=True)
        optimizer.step()


def _both_ways(stop: Callable[..., Any], draw: Callable[..., Tensor], *inputs: Tensor) -> None:
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    results = torch.utils._pytree.tree_flatten(stop(*leaves))[0]
    for result in results:
        if isinstance(result, Tensor) and result.requires_grad:
            sources = [leaf for leaf in leaves if leaf.requires_grad]
            seed = draw(*result.shape, dtype=result.dtype)
            with contextlib.suppress(*_REFUSALS):
                torch.autograd.grad(result, sources, seed, retain_graph=True, allow_unused=True)


def take_tour(device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    """Gives each stop's name, and makes its calls when the next is asked for."""
    generator = torch.Generator().manual_seed(torch.initial_seed())

    def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():  # it is no part of the trial
            return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    ids = torch.randint(COLUMNS, (ROWS, COLUMNS), generator=generator, device="cpu").to(device)
    matrices = draw(ROWS, COLUMNS), draw(ROWS, COLUMNS), ids
    images = draw(*IMAGES), draw(IMAGES[1], IMAGES[1], 3, 3)
    stops = {
        name: functools.partial(_both_ways, stop, draw, *inputs)
        for table, inputs in ((ON_MATRICES, matrices), (ON_IMAGES, images))
        for name, stop in table.items()
    }
    for name, (kind, options) in _OPTIMIZERS.items():
        for form in ("foreach", "fused"):
            # Torch's own CPU kernel fails here in 16 bits, which says nothing of a stack that
            # never calls it. examples/faults/torch_fused_sgd_16_bits.py shows that.
            own = torch.float32 if (form, name, device.type) == ("fused", "SGD", "cpu") else dtype
            weights = functools.partial(draw, dtype=own)
            stops[f"{form} {name}"] = functools.partial(
                _optimize, kind, {**options, form: True}, weights
            )
    for name, make_calls in stops.items():
        yield name
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(*_REFUSALS))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch._C._DisableAutocast())
            make_calls()
