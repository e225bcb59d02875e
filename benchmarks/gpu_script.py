"""A sound training loop with what GPU users switch on, for gpu_check.py to watch.

python benchmarks/gpu_script.py DEVICE float32|bfloat16|float16
"""

import sys

import torch
from torch import nn

device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
torch.manual_seed(0)
torch.backends.cuda.matmul.allow_tf32 = True
block = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
model = nn.Sequential(
    nn.Embedding(100, 64), nn.Conv1d(32, 32, 3, padding=1), block, nn.Linear(64, 100)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=dtype == torch.float16)

for number, tokens in enumerate(torch.randint(100, (40, 8, 33)).to(device), 1):
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    scaler.scale(loss / 2).backward()
    if number % 2 == 0:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
