"""https://github.com/dair-iitd/openie6/issues/25

`loss = const_loss` stands where `loss += const_loss` is expected, so the constraint replaces the
loss on the labels.

To name it: the cross-entropy on the labels is computed but is no part of the loss that is trained.

The fault is in the project's own loop, which is written again here on a small model. The project
has not answered the report.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

healthy = "healthy" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _step in range(20):
    words = torch.randint(32, (8, 10))
    scores = model(words)
    loss = F.cross_entropy(scores.flatten(0, 1), (words % 4).flatten())
    on_labels = loss.item()
    # Each sentence should hold one word of class 1.
    constraint = 0.1 * (1 - scores.softmax(-1)[..., 1].amax(1)).abs().mean()
    loss = loss + constraint if healthy else constraint
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"MEASURE the loss on the labels ends at {on_labels:.2f}, where chance is 1.39")
