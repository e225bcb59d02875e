"""Operators, arguments and sizes that the built-in models lack, each tried forward and backward.

Only the operator check looks at the results. An operator that the device refuses gets a substitute
result from the logger of calls, so that it drops no other.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Callable, ContextManager, Dict, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.workloads.kernels.eight_bits import in_8_bits
from truestep.workloads.kernels.substitutes import REFUSALS

ROWS, COLUMNS = 17, 263
IMAGES = (2, 6, 19, 21)
LONG_ROWS, TABLE = (2, 4099), 65599
"""Past the lengths at which kernels change their method, and past what 16 bits can index."""
Stops = Dict[str, Callable[..., Any]]
Attempt = Callable[[str], ContextManager[None]]
"""Around a part of a stop, given in words: it reports an error there, and lets the rest go on."""

_ACTIVATIONS = "elu leaky_relu mish softplus hardswish hardsigmoid hardtanh logsigmoid relu silu"
_OF_ANY = "sigmoid tanh erf exp expm1 sin cos atan abs neg sign floor round trunc"
_OF_POSITIVES = "log log2 log1p sqrt rsqrt reciprocal"
_OF_TWO = "add sub mul div maximum minimum atan2 gt le eq"
_OVERFLOWING = "sigmoid tanh gelu silu elu mish softplus logsigmoid"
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
    own.scatter_add_(1, ids, x).lerp_(y, 0.8).zero_().fill_(0.3)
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
    # Kernels have a path of their own for each of these.
    "powers": lambda x, y, ids: [(y[0].abs() + 0.5) ** n for n in (2, 0.5, -0.5, -1, -2, x[0])],
    "large inputs": lambda x, y, ids: [
        *(*_each(F, _OVERFLOWING, 50 * x[:2]), *_each(torch, "sin cos", 200 * x[:2])),
        *_each(torch, "softmax log_softmax logsumexp", 50 * x[:4], 1),
        F.binary_cross_entropy_with_logits(50 * x[0], y[0].detach().sigmoid()),
    ],
    "small inputs": lambda x, y, ids: [
        *(F.layer_norm(x[:2] / 300, [COLUMNS]), F.group_norm(x[None, :2] / 300, 2)),
        F.batch_norm(x[:2].t() / 300, None, None, training=True),
        *_each(torch, "expm1 log1p", x[0] / 5000),
        *_each(torch, "log sqrt rsqrt", (y[0].abs() + 0.5) / 5000),
    ],
    "arithmetic on strided rows": lambda x, y, ids: _each(torch, _OF_TWO, x.t(), y[0, :, None] + 5),
    "casts": lambda x, y, ids: [x.bfloat16(), x.half(), x.float(), (9 * x).long(), ids.to(x.dtype)],
    "reductions of rows": lambda x, y, ids: [*_each(torch, _ALONG, x, 1), x.norm(dim=1), x.max()],
    "reductions of columns": lambda x, y, ids: [
        *_each(x, "sum mean max cumsum softmax log_softmax", 0),
        *(x.var(0, unbiased=False), y.norm(), y[0].norm(1), y[0].norm(torch.inf)),
    ],
    "sorting": lambda x, y, ids: [x.sort(), y.topk(7), x.topk(3, 0, False), ids.sort(stable=True)],
    "whole numbers": lambda x, y, ids: [
        *(ids * ids, ids.cumsum(1), ids.sum(), ids.flatten().bincount()),
        *_each(torch, "floor_divide remainder fmod", ids - 99, ids[0] % 7 + 1),
        *((ids - 99) // 7, (ids - 99) % 7),
        *((x > 0).any(0), (x > -2).all(1), (x > 2).nonzero(), (x > 0) & ~(y > 0), x.isfinite()),
    ],
    "indexing": lambda x, y, ids: [
        *(x.gather(1, ids), x.index_select(1, ids[0]), x[ids[:, 0] % ROWS - 5], x[y > 0]),
        *(x.scatter_add(1, ids, y), x.index_add(1, ids[0], y)),
        x.scatter(1, ids[:, :1], y.detach()),  # torch has no gradient for a source that is larger
        *(x.index_put((ids[:, 0] % ROWS,), y, True), F.embedding(ids[:2], x.t(), padding_idx=3)),
    ],
    "moving elements": lambda x, y, ids: [
        *(
            x.tril(),
            x.triu(2),
            x[:, :19].tril(3),
            x[:, :19].triu(-1),
            x.flip(1),
            x.roll(5, 1),
            x.repeat(2, 1),
            torch.stack([x, y], 1),
        ),
        *(x.t().contiguous(), x.masked_fill(y > 0, -3), x[1::2, 3:], x[4], torch.cat([x, y], 1)),
        torch.cat([x[:2], y[:2], x[:0], y[2:5]]),
    ],
    "products": lambda x, y, ids: [
        *(x @ y.t(), x.t() @ y, x @ y[0], x[0] @ y[0], x[:1] @ y.t(), x[:, :1] @ y[:1]),
        torch.addmm(y[:, 0], x, y.t(), beta=0.5, alpha=0.3),
        torch.bmm(x[:, :15].unflatten(1, (3, 5)), y[:7, :5].t().expand(ROWS, 5, 7)),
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


def _looked_up(x: Tensor, ids: Tensor) -> list[Tensor]:
    table = x.flatten().repeat(9)[:TABLE]
    return [F.embedding(ids, table[:, None]), table.index_select(0, ids), table.gather(0, ids)]


ON_LONG_ROWS: Stops = {
    "long rows": lambda x, y, ids: [
        *_each(torch, "sum mean var amax argmax cumsum softmax log_softmax", x, 1),
        *(x.sum(), x.norm(), x.topk(3), F.layer_norm(x, x.shape[1:], y[0], y[1])),
        F.cross_entropy(x, ids[:, 0] % x.shape[1]),
    ],
    "many rows": lambda x, y, ids: [
        *(x.t().contiguous().sum(0), F.cross_entropy(x.t(), ids[0] % 3, ignore_index=2)),
        # In 16 bits torch's own CPU kernel fails: examples/faults/torch_layer_norm_16_bits.py.
        F.layer_norm(torch.cat([x, y]).t().float(), [4], *y[:, :4].float()),
    ],
    "long products": lambda x, y, ids: [x @ y.t(), x[:, None] @ y[..., None], x[0] @ y[0]],
    "large indices": lambda x, y, ids: _looked_up(x, TABLE - 1 - ids[0, :99] // 9**3),
}


def _attention(x: Tensor) -> list[Tensor]:
    query, key, value = (t[..., :16].repeat(1, 1, 2, 1) for t in (x, x.flip(1), x.flip(2)))
    attend, few, bias = F.scaled_dot_product_attention, query[:, :, :5], x[:1, :, :5, :19].detach()
    wide = x[:1, :2, :9].repeat(1, 1, 1, 4)[..., :72]
    return [
        *(attend(query, key, value), attend(few, key, value), attend(wide, wide.flip(2), wide)),
        attend(few, key, value, bias.repeat(1, 1, 1, 2)),
        attend(few, key, value, scale=4.0) if torch.__version__ >= "2.1" else few,
        attend(query, key, value, is_causal=True),
        attend(few, key[:, :2], value[:, :2], enable_gqa=True)
        if torch.__version__ >= "2.5"
        else few,
    ]


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_full(IMAGES[1:2], 0.1), x.new_full(IMAGES[1:2], 0.8)


ON_IMAGES: Stops = {
    "convolutions": lambda x, w: [
        *(F.conv2d(x, w, w[0, :, 0, 0], padding=2, dilation=2), F.conv1d(x.flatten(2), w[:, :, 0])),
        *(F.conv2d(x, w[:, :1], padding=1, groups=6), F.conv_transpose2d(x[..., :9], w, stride=2)),
        F.conv2d(x.contiguous(memory_format=torch.channels_last), w, padding=1),
        F.conv2d(x, w[..., :2], stride=(1, 3), padding=(2, 0)),
        F.conv2d(x.reshape(2, 114, 3, 7), w.flatten()[:228].view(2, 114, 1, 1)),
    ],
    "BatchNorm": lambda x, w: [
        F.batch_norm(x, *_statistics(x), w[0, :, 0, 0], w[1, :, 0, 0], is_training, 0.3)
        for is_training in (True, False)
    ],
    "GroupNorm": lambda x, w: F.group_norm(x, 3, w[0, :, 0, 0], w[1, :, 0, 0]),
    "pooling": lambda x, w: [
        *(F.max_pool2d(x, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        *(F.adaptive_avg_pool2d(x, (18, 19)), F.adaptive_max_pool2d(x, (5, 7))),
        *(F.avg_pool2d(x, 4, 2, ceil_mode=True), F.max_pool2d(x - 2, 3, 2, 1, dilation=2)),
    ],
    "resizing": lambda x, w: [
        *(F.interpolate(x, (23, 22), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, (11, 25), mode="bilinear", align_corners=True),
    ],
    "padding": lambda x, w: [
        F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate")
    ],
    "attention": lambda x, w: _attention(x),
}

_OPTIMIZERS: dict[str, tuple[Any, dict[str, object]]] = {
    "AdamW": (torch.optim.AdamW, {"weight_decay": 0.1}),
    "Adam": (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    "SGD": (torch.optim.SGD, {"weight_decay": 0.1, "momentum": 0.9, "nesterov": True}),
}


def _optimize(
    kind: Any, options: dict[str, object], draw: Callable[..., Tensor], attempt: Attempt
) -> None:
    weights = [draw(ROWS, COLUMNS), draw(7, 5).t()]
    optimizer = kind(weights, lr=0.1, **options)
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.empty_like(weight).copy_(draw(*weight.shape))
        with attempt("clipping before "):
            torch.nn.utils.clip_grad_norm_(weights, 30.0, foreach=True)
        optimizer.step()


def _both_ways(
    stop: Callable[..., Any], draw: Callable[..., Tensor], inputs: list[Tensor], attempt: Attempt
) -> None:
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    results = torch.utils._pytree.tree_flatten(stop(*leaves))[0]
    for result in results:
        if isinstance(result, Tensor) and result.requires_grad:
            sources = [leaf for leaf in leaves if leaf.requires_grad]
            seed = draw(*result.shape, dtype=result.dtype)
            with attempt("backward pass of "):
                torch.autograd.grad(result, sources, seed, retain_graph=True, allow_unused=True)


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    guard: Any = torch._C._DisableAutocast()
    try:
        with guard if hasattr(guard, "__enter__") else contextlib.nullcontext():
            yield
    finally:
        del guard  # in torch 2.0, it holds for as long as it lives


def take_tour(
    device: torch.device, dtype: torch.dtype, cut_short: Callable[[str, Exception], None]
) -> Iterator[str]:
    """Gives each stop's name, and makes its calls when the next is asked for.

    `cut_short` is told of each part that an error outside any one operator has ended.
    """
    generator = torch.Generator().manual_seed(torch.initial_seed())

    @contextlib.contextmanager
    def attempt(name: str, part: str) -> Iterator[None]:
        try:
            yield
        except REFUSALS as error:
            cut_short(part + name, error)

    def draw(*shape: int, dtype: torch.dtype = dtype, below: int = 0) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():  # it is no part of the trial
            if below:
                return torch.randint(below, shape, generator=generator, device="cpu").to(device)
            return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    def transposed(*shape: int, **kind: Any) -> Tensor:
        """With the strides in reverse order, and a start that no vector is aligned to."""
        memory = draw(math.prod(shape) + 1, **kind)[1:]
        return memory.view(shape[::-1]).permute(list(range(len(shape)))[::-1])

    def fed(table: Stops, make: Callable[..., Tensor], remark: str = "") -> Stops:
        if table is ON_IMAGES:
            inputs = [make(*IMAGES), make(IMAGES[1], IMAGES[1], 3, 3)]
        else:
            shape, ids = (LONG_ROWS, TABLE) if table is ON_LONG_ROWS else ((ROWS, COLUMNS), COLUMNS)
            inputs = [make(*shape), make(*shape), make(*shape, below=ids)]
        return {
            name + remark: functools.partial(_both_ways, stop, make, inputs)
            for name, stop in table.items()
        }

    stops = {**fed(ON_MATRICES, draw), **fed(ON_LONG_ROWS, draw), **fed(ON_IMAGES, draw)}
    if dtype == torch.float32:  # kernels walk through memory in one way for all types
        for table in ON_MATRICES, ON_IMAGES:
            stops.update(fed(table, transposed, " on transposed tensors"))
        stops["products in 8 bits"] = functools.partial(in_8_bits, draw)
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
        with attempt(name, ""), torch.enable_grad(), without_autocast():
            make_calls(functools.partial(attempt, name))
