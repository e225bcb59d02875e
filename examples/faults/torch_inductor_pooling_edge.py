"""Inductor's backward pass of average pooling has a wrong divisor for a window over the edge."""

import torch
import torch.nn.functional as F


def pooled(voxels, pixels):
    in_3d = F.avg_pool3d(voxels, (1, 3, 3), stride=2, padding=(0, 1, 1), ceil_mode=True)
    return in_3d.sum() + F.avg_pool2d(pixels, 3, stride=2, ceil_mode=True).sum()


inputs = [torch.ones(shape, requires_grad=True) for shape in [(1, 1, 1, 4, 4), (1, 1, 4, 4)]]
gradients = (torch.autograd.grad(f(*inputs), inputs) for f in (pooled, torch.compile(pooled)))
for name, right, found in zip(("avg_pool3d", "avg_pool2d"), *gradients):
    verdict = "fixed" if torch.allclose(found, right) else "FAULT"
    found, right = found.flatten()[-1], right.flatten()[-1]
    print(f"{verdict}: in {name}, the corner's gradient is {found:.3f}, not {right:.3f}")
