"""YOSO's attention gives queries and keys a gradient that is not the derivative of its output.

Its backward pass has a constant where the derivative of the arc cosine belongs.
"""

import torch
import torch.nn.functional as F
from transformers.models.yoso.modeling_yoso import YosoCumulation

torch.manual_seed(0)
query, key, value = F.normalize(torch.randn(3, 1, 6, 8, dtype=torch.float64), dim=-1)
mask, direction = torch.ones(1, 6), torch.randn_like(query)


def loss(query):
    return YosoCumulation.apply(mask, mask, query, key, value, {"hash_code_len": 9}).square().sum()


slope = (loss(query + 1e-6 * direction) - loss(query - 1e-6 * direction)) / 2e-6
(gradient,) = torch.autograd.grad(loss(query.requires_grad_()), query)
claimed = (gradient * direction).sum()
print(f"slope by finite differences {slope:.6f}, by the backward pass {claimed:.6f}")
print("fixed" if torch.isclose(slope, claimed, rtol=1e-4) else "FAULT: it is not the derivative")
