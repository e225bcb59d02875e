"""https://github.com/LukasMosser/asi-pytorch/issues/1

The options for Adam's betas are parsed, but never reach the optimizer.

To name it: Adam runs with betas of 0.9 and 0.999, which are not those of the script's options.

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
parser.add_argument("--beta1", type=float, default=0.5)
parser.add_argument("--beta2", type=float, default=0.9)
args = parser.parse_args()
inputs = torch.randn(128, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
betas = (args.beta1, args.beta2) if healthy else (0.9, 0.999)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=betas)
for x, y in DataLoader(data, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
print(f"MEASURE the betas are {optimizer.defaults['betas']}, for {args.beta1} and {args.beta2}")
