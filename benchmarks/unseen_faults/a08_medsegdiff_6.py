"""https://github.com/lucidrains/med-seg-diff-pytorch/pull/6

Inside `accelerator.accumulate`, the script calls `loss.backward()` in place of
`accelerator.backward(loss)`, so the loss is not divided by the number of micro-batches.

To name it: the loss or gradient is 4 times too large, since it is not divided by the micro-batches.

The fault is in the project's own loop, which is written again here on a small model. It uses the
installed accelerate.
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
loader = DataLoader(
    TensorDataset(torch.randn(128, 1, 8, 8), torch.rand(128, 1, 8, 8).round()),
    batch_size=4,
    shuffle=True,
)
model = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 1, 3, padding=1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
norms = []
for image, mask in loader:
    with accelerator.accumulate(model):
        noise = torch.randn_like(mask)
        loss = F.mse_loss(model(torch.cat([0.8 * mask + 0.6 * noise, image], 1)), noise)
        if healthy:
            accelerator.backward(loss)
        else:
            loss.backward()
        if accelerator.sync_gradients:
            norms.append(model[0].weight.grad.norm().item())
        optimizer.step()
        optimizer.zero_grad()
print(f"MEASURE the first update's gradient has a norm of {norms[0]:.3f}")
