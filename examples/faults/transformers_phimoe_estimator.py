"""Phi-MoE's router trains on an estimate, which is not the derivative of its forward pass.

It means to: where it samples an expert that is not the best, it scales the gate by a third and
leaves the gradient whole.
"""

import torch
from transformers.models.phimoe.modeling_phimoe import sparsemixer

scores = torch.tensor([[1.0, 0.99, 0.985, 0.98]], dtype=torch.float64).repeat(32, 1)
direction = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)).double()


def loss(scores):
    torch.manual_seed(0)  # the same experts each time
    return sparsemixer(scores, jitter_eps=0.05, training=True)[0].sum()


slope = (loss(scores + 1e-7 * direction) - loss(scores - 1e-7 * direction)) / 2e-7
(gradient,) = torch.autograd.grad(loss(scores.requires_grad_()), scores)
claimed = (gradient * direction).sum()
print(f"slope by finite differences {slope:.6f}, by the backward pass {claimed:.6f}")
print("fixed" if torch.isclose(slope, claimed, rtol=1e-4) else "FAULT: it is not the derivative")
