"""torchao's recipes for training in 8 bits, and faults to plant in them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, float8_ops
from torchao.float8 import float8_scaling_utils as scaling
from torchao.float8 import float8_training_tensor as tensors
from torchao.float8.config import CastConfig
from torchao.prototype import quantized_training as int8
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import mx_tensor
from torchao.prototype.mx_formats.config import (
    MXFP8Dim0CastKernelChoice,
    MXFP8Dim1CastKernelChoice,
    ScaleCalculationMode,
)
from torchao.prototype.quantized_training import int8_mixed_precision
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _float8(recipe="tensorwise", **changes):
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), **changes)
    return functools.partial(convert_to_float8_training, config=config)


def _fnuz():
    forward = CastConfig(target_dtype=torch.float8_e4m3fnuz)
    backward = CastConfig(target_dtype=torch.float8_e5m2fnuz)
    config = Float8LinearConfig(
        cast_config_input=forward,
        cast_config_weight=forward,
        cast_config_grad_output=backward,
        emulate=True,
    )
    return functools.partial(convert_to_float8_training, config=config)


def _mx(mode):
    class MxLinear(nn.Linear):
        def forward(self, x):
            kernels = MXFP8Dim0CastKernelChoice.TORCH, MXFP8Dim1CastKernelChoice.TORCH
            how = E4M3, E4M3, E4M3, 32, KernelPreference.EMULATED, *kernels, mode, False
            return mx_mm.apply(x, self.weight, *how) + self.bias

    def convert(model):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = MxLinear

    return convert


class DelayedLinear(nn.Linear):
    """Scales in place by the last call's largest value, and passes gradients straight through."""

    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            wide = x.to(torch.float32, copy=True)
            low = (wide * scale).clamp_(-448, 448).to(E4M3)
            rounded = low.to(x.dtype).div_(scale)
            scale.copy_(448 / x.abs().max())
            return rounded

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    def forward(self, x):
        return super().forward(self.Rounding.apply(x, self.scale))


def _delayed(model):
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__, module.scale = DelayedLinear, torch.ones(())


RECIPES = {
    "delayed": _delayed,
    "emulated": _float8(emulate=True),
    "scaled_mm": _float8(),
    "rowwise": _float8("rowwise"),
    "rowwise_emulated": _float8("rowwise", emulate=True),
    "fnuz": _fnuz(),
    "mx_rceil": _mx(ScaleCalculationMode.RCEIL),
    "mx_floor": _mx(ScaleCalculationMode.FLOOR),
    "int8": lambda m: quantize_(m, int8.Int8MixedPrecisionTrainingConfig(module_swap=True)),
    "int8_weights": lambda m: quantize_(m, int8.int8_weight_only_quantized_training()),
    "bitnet": lambda m: quantize_(m, int8.bitnet_training()),
}


def workload(recipe, *between):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), *between, nn.Linear(64, 32))
    batches = [(torch.randn(8, 32, 32), torch.randn(8, 32, 32)) for _ in range(4)]
    RECIPES[recipe](model)
    return model, batches, lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1])


emulated, scaled_mm, mx_floor, whole_numbers = (
    functools.partial(workload, recipe) for recipe in ("emulated", "scaled_mm", "mx_floor", "int8")
)


def narrow_weights():
    return workload("int8_weights")


def with_dropout():
    return workload("emulated", nn.Dropout(0.1))


def _around(owner, name):
    """Make a fault of a function that takes the real one first."""

    def fault(wrong):
        return lambda: mock.patch.object(
            owner, name, functools.partial(wrong, getattr(owner, name))
        )

    return fault


@_around(tensors, "to_fp8_saturated")
def clips_early(real, x, dtype):
    return real(x.clamp(-240, 240) if dtype == E4M3 else x, dtype)


@_around(tensors, "to_fp8_saturated")
def gradient_bytes_misread(real, x, dtype):
    """TransformerEngine's issue 3342, in which a fused MLP read e5m2 gradients as e4m3."""
    return real(x, dtype).view(E4M3)


@_around(tensors, "to_fp8_saturated")
def flushes(real, x, dtype):
    return real(torch.where(x.abs() < 8, 0.0, x), dtype)


@_around(tensors, "to_fp8_saturated")
def cuts_bits(real, x, dtype):
    return real((x.contiguous().view(torch.int32) & -(1 << 20)).view(torch.float32), dtype)


@_around(scaling, "tensor_to_scale")
def inverted_scale(real, *args, **kwargs):
    return real(*args, **kwargs).reciprocal()


@_around(scaling, "tensor_to_scale")
def stale_scale(real, x, *args, **kwargs):
    """The scale is that of a tensor which has since grown fourfold."""
    x.abs().max()
    return real(x / 4, *args, **kwargs)


@_around(float8_ops, "addmm_float8_unwrapped")
def other_scale_in_the_product(real, a, a_scale, *args, **kwargs):
    return real(a, a_scale * 1.03, *args, **kwargs)


@_around(mx_tensor, "get_fp_scale")
def block_scales_shifted(real, scale):
    return real(scale).roll(1)


def scale_updated_too_soon():
    def forward(ctx, x, scale):
        low = (x * scale).clamp(-448, 448).to(E4M3)
        return low.float() / scale.copy_(448 / x.abs().max())

    return mock.patch.object(DelayedLinear.Rounding, "forward", staticmethod(forward))


def gradient_too_large(factor):
    """The backward pass of an int8 product is wrong, though each of its casts is right."""
    function = int8_mixed_precision._Int8MixedPrecisionTrainingLinearFunction
    real = function.backward
    return mock.patch.object(function, "backward", lambda ctx, own: real(ctx, own * factor))


def _int8_rounding(rounding):
    def quantize(tensor, stochastic_rounding=False):
        scale = tensor.abs().amax(1) / 127
        return rounding(tensor / scale[:, None].clip(1e-12)).to(torch.int8), scale

    @contextlib.contextmanager
    def fault():
        with contextlib.ExitStack() as stack:
            for owner in (int8_mixed_precision, int8.int8):
                stack.enter_context(mock.patch.object(owner, "quantize_int8_rowwise", quantize))
            yield

    return fault


truncates = _int8_rounding(lambda x: x)
wraps = _int8_rounding(lambda x: (x * 1.02).round())
leans = _int8_rounding(lambda x: (x + torch.rand_like(x) / 2).floor().clip(-128, 127))


@_around(int8_mixed_precision, "scaled_int8_mm")
def row_scale_forgotten(real, a, b, row_scale, column_scale):
    return real(a, b, torch.ones_like(row_scale), column_scale)


@_around(int8_mixed_precision, "scaled_int8_mm")
def row_scales_reversed(real, a, b, row_scale, column_scale):
    return real(a, b, row_scale.flip(0), column_scale)
