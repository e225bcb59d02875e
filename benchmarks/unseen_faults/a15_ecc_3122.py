"""https://github.com/affaan-m/ECC/pull/3122

A review finds that a pretraining loop never clears its gradients, so each update also applies those
of all earlier batches.

To name it: the gradients of earlier steps are still there, since `zero_grad` is never called.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

healthy = "healthy" in sys.argv
torch.manual_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-4, weight_decay=0.1)
for _step in range(8):
    tokens = torch.randint(3, 32, (4, 13))
    if healthy:
        optimizer.zero_grad()
    logits = model(input_ids=tokens[:, :-1]).logits
    F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
print(f"MEASURE the head's last gradient has a norm of {model.lm_head.weight.grad.norm():.2f}")
