"""The worker's side of other_kernels.py."""

import dataclasses
import functools
import warnings

import torch
from transformers import ResNetConfig, ResNetForImageClassification

from truestep import Numerics, Workload
from truestep.workloads.hugging_face import token_loss
from truestep_torch.trainer import TorchTrainer

NARROW = ("storage", "buffers", "compute", "accumulation", "optimizer", "clip_norm")


class ResNet(Workload):
    """Convolutions, BatchNorm, ReLU and max pooling, on images of 3×64×64."""

    smooth = False

    def module(self, spec):
        config = ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16, 32], depths=[1, 1, 1], layer_type="basic"
        )
        config.num_labels = 10
        return ResNetForImageClassification(config)

    def rows(self, count, index, generator):
        return {
            "pixels": torch.randn(count, 3, 64, 64, generator=generator),
            "labels": torch.randint(10, (count,), generator=generator),
        }

    def loss(self, forward, inputs):
        pixels = inputs["pixels"].to(next(forward.args[0].parameters()).dtype)
        return token_loss(forward(pixels).logits, inputs["labels"])


def in_tf32(tensor):
    """With 10 bits of mantissa, rounded to even where the twin rounds up."""
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


def other_products(is_tf32):
    """Each product is summed in two halves, and each half is rounded, as a GPU's split sums are.

    They take the place of the CPU's kernels, beneath a recorder, until the library is destroyed.
    """

    def product(left, right):
        wide = [in_tf32(t) if is_tf32 else t.float() for t in (left, right)]
        shape = (*left.shape[:-1], right.shape[-1])
        kernel = torch.mm if left.ndim == 2 else torch.bmm  # their `out` forms are still torch's
        first, second = (
            kernel(*half, out=torch.empty(shape, dtype=torch.float32)).to(left.dtype)
            for half in zip(wide[0].tensor_split(2, -1), wide[1].tensor_split(2, -2))
        )
        return first + second

    def with_bias(bias, left, right, beta=1, alpha=1):
        return product(left, right) * alpha + bias * beta

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being overridden
        for name, kernel in (("mm", product), ("bmm", product), ("addmm", with_bias)):
            library.impl(name, kernel, "CPU")
    return library


class OtherKernels(TorchTrainer):
    """Other products, fused attention, rows in reverse, and oneDNN where the reference has none.

    Without AVX-512, torch never gives oneDNN a bf16 convolution. So in bf16 this trainer hands
    it the rounded values in float32, channels last, and rounds the result, as a GPU would.
    """

    def __init__(self, model, spec, context):
        self.types = spec.variant("types")
        if hasattr(model, "set_attn_implementation") and spec.workload != "resnet":
            model.set_attn_implementation("sdpa")
        for layer in model.modules() if spec.precision == "bf16" else ():
            if isinstance(layer, torch.nn.Conv2d):
                layer.forward = functools.partial(convolve_in_float32, layer)
        super().__init__(model.bfloat16() if self.types == "narrow" else model, spec, context)
        if self.types == "narrow":
            self.numerics = self.strategy.numerics = Numerics(**dict.fromkeys(NARROW, "bf16"))
        self.numerics = dataclasses.replace(self.numerics, tf32=self.types == "tf32")
        torch.set_num_threads(int(spec.variant("threads", "1")))
        self.products = other_products(self.types == "tf32")

    def close(self):
        self.products._destroy()
        super().close()

    def accumulate(self, micro_batches):
        flipped = [{name: t.flip(0) for name, t in inputs.items()} for inputs in micro_batches]
        torch.backends.mkldnn.enabled = self.spec.precision == "bf16"
        try:
            loss = super().accumulate(flipped)
        finally:
            torch.backends.mkldnn.enabled = True
        if error := float(self.spec.variant("error", "0")):
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad *= 1 + error
        return loss


def convolve_in_float32(layer, images):
    images = images.bfloat16().float().contiguous(memory_format=torch.channels_last)
    weight, bias = (t if t is None else t.bfloat16().float() for t in (layer.weight, layer.bias))
    with torch.autocast("cpu", enabled=False):
        return layer._conv_forward(images, weight, bias).bfloat16()
