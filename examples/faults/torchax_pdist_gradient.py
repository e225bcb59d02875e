"""The gradient of torchax's pdist is NaN. Run it where torchax is."""

import jax
import torch

from truestep_torchax.stack import env  # imports torchax beside torch 2.13, and nothing else


def distances(points):
    with env:
        return env.t2j_iso(torch.ops.aten._pdist_forward(env.j2t_iso(points)).sum())


found = float(jax.grad(distances)(jax.numpy.array([[0.0, 0.0], [3.0, 4.0]]))[1, 0])
print(f"{'fixed' if abs(found - 0.6) < 1e-6 else 'FAULT'}: the gradient is {found}, not 0.6")
