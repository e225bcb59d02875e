"""Inductor's backward pass of avg_pool2d has a wrong divisor for a window over the edge."""

import torch


def pooled(pixels):
    return torch.nn.functional.avg_pool2d(pixels, 3, stride=2, ceil_mode=True).sum()


pixels = torch.ones(1, 1, 4, 4, requires_grad=True)
right, found = (torch.autograd.grad(f(pixels), pixels)[0] for f in (pooled, torch.compile(pooled)))
verdict = "fixed" if torch.allclose(found, right) else "FAULT"
print(f"{verdict}: the corner's gradient is {found[0, 0, 3, 3]:.3f}, not {right[0, 0, 3, 3]:.3f}")
