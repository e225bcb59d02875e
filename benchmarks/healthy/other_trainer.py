"""The worker's side of other_kernels.py."""

import contextlib
import dataclasses
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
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


class Tf32(TorchDispatchMode):
    """Products of values with 10 bits of mantissa, rounded to even where the twin rounds up."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
            args = (*args[:-2], *map(self.rounded, args[-2:]))
        return func(*args, **(kwargs or {}))

    def rounded(self, tensor):
        mantissa, exponent = torch.frexp(tensor)
        return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


class OtherKernels(TorchTrainer):
    """Fused attention, rows summed in reverse, and oneDNN where the reference has none.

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

    def accumulate(self, micro_batches):
        flipped = [{name: t.flip(0) for name, t in inputs.items()} for inputs in micro_batches]
        torch.backends.mkldnn.enabled = self.spec.precision == "bf16"
        try:
            with Tf32() if self.types == "tf32" else contextlib.nullcontext():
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
    with torch.autocast("cpu", enabled=False):
        return layer._conv_forward(images, layer.weight.bfloat16().float(), None).bfloat16()
