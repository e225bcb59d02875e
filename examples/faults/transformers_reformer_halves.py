"""Reformer's reversible layers give each half of their input the gradient of the other half.

The model trains rightly all the same, since it feeds them two copies of one tensor.
"""

import torch
from transformers import ReformerConfig
from transformers.models.reformer.modeling_reformer import ReformerEncoder, _ReversibleFunction

torch.manual_seed(0)
sizes = {"hidden_size": 8, "attention_head_size": 4, "feed_forward_size": 8}
no_dropout = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}
layers = ReformerEncoder(
    ReformerConfig(attn_layers=["local"], **sizes, **no_dropout)
).layers.double()
halves, direction = torch.randn(2, 1, 4, 16, dtype=torch.float64)


def loss(halves):
    unused = (None, None, [], [], None, False, None, False, False)
    return _ReversibleFunction.apply(halves, layers, *unused).square().sum()


slope = (loss(halves + 1e-6 * direction) - loss(halves - 1e-6 * direction)) / 2e-6
loss(halves.requires_grad_()).backward()
claimed, swapped = (halves.grad * direction).sum(), (halves.grad.roll(8, -1) * direction).sum()
print(f"slope by finite differences {slope:.6f}, by the backward pass {claimed:.6f}")
print(f"by the backward pass, with its halves swapped back {swapped:.6f}")
print("fixed" if torch.isclose(slope, claimed, rtol=1e-4) else "FAULT: it is not the derivative")
