"""On the CPU, torchax adds up a bfloat16 bias's gradient in bfloat16. Run it where torchax is."""

import torch

from truestep_torchax.stack import env, torchax  # imports torchax beside torch 2.13


def loss(bias, weight, pixels):
    return torch.nn.functional.conv2d(pixels, weight, bias).float().sum()


with env:
    shapes = (1,), (1, 1, 1, 1), (1, 1, 32, 32)
    tensors = [torch.ones(shape, dtype=torch.bfloat16).to("jax") for shape in shapes]
    total = float(torchax.interop.jax_value_and_grad(loss)(*tensors)[1].jax()[0])
print(f"{'fixed' if total == 1024 else 'FAULT'}: 1,024 ones add up to {total:g}")
