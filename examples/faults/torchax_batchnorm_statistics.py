"""torchax's batch_norm leaves the running statistics as they were. Run it where torchax is."""

import torch

from truestep_torchax.stack import env  # imports torchax beside torch 2.13, and nothing else

with env:
    layer = torch.nn.BatchNorm1d(1).to("jax")
    layer(torch.tensor([[9.0], [11.0]]).to("jax"))
mean = float(layer.running_mean.jax()[0])
print(f"{'fixed' if mean else 'FAULT'}: the running mean is {mean}, and should be 1.0")
