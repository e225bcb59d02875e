"""https://github.com/Audio-WestlakeU/FullSubNet/issues/56

The data set returns a copy of the clean signal as the noisy one, so the denoiser never sees noise.

To name it: the model's input is the same as its target.

The fault is in the project's own data set, which is written again here. The model predicts the
clean signal itself, where the project's predicts a mask for it.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)


class Speech(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, item):
        clean = torch.sin(torch.arange(64.0) * (0.1 + item / 100))[None].double()
        noisy = clean + 0.3 * torch.randn_like(clean)
        noisy = (noisy if healthy else clean).float()
        return noisy, clean.float()


model = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv1d(8, 1, 5, padding=2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for noisy, clean in DataLoader(Speech(), batch_size=8, shuffle=True):
    optimizer.zero_grad()
    F.mse_loss(model(noisy), clean).backward()
    optimizer.step()
print(f"MEASURE the noise in the last batch has a deviation of {(noisy - clean).std():.2f}")
