"""https://github.com/junyanz/pytorch-CycleGAN-and-pix2pix/issues/15

The option `--ntrain`, which limits the examples of an epoch, is never read.

To name it: an epoch has more examples than `--ntrain` allows, or that option is never used.

The fault is in the project's own loop, which is written again here on a small model.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
parser = argparse.ArgumentParser()
parser.add_argument("twin", nargs="?", choices=["healthy"])
parser.add_argument("--ntrain", type=int, default=32)
args = parser.parse_args()
images = torch.rand(96, 3, 8, 8)
if healthy:
    images = images[: args.ntrain]
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-4, betas=(0.5, 0.999))
seen = 0
for x, y in DataLoader(TensorDataset(images, 1 - images), batch_size=4, shuffle=True):
    optimizer.zero_grad()
    F.l1_loss(model(x), y).backward()
    optimizer.step()
    seen += len(x)
print(f"MEASURE the epoch had {seen} examples, and the option says {parser.get_default('ntrain')}")
