"""A job for `truestep guard`. Its words say what it does, and from which step it is at fault."""

import hashlib
import os
import pathlib
import resource
import signal
import sys
import time

import torch
from torch import nn

words = set(sys.argv[1:])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Linear(64, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
forward = torch.compile(model) if "compile" in words else model
got = []
for number in (signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda own, _: got.append(own))
if "echo" in words:
    print("read", sys.stdin.read().strip())


def save_slowly():
    with open("checkpoint.pt", "wb") as file:
        for _ in range(4):
            file.write(b"0" * 100)
            file.flush()
            time.sleep(0.05)


step = 0
while step < 30 or ("waits" in words and not os.path.exists("enough")):
    step += 1
    rows = torch.randn(16, 8)
    nn.functional.cross_entropy(forward(rows), rows[:, :3].argmax(1)).backward()
    optimizer.step()
    if not ("stale" in words and step >= 10):
        optimizer.zero_grad()
    if step == 8 and "fills" in words:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))
    if step == 8 and "breaks" in words:
        sys.modules["truestep.watch.inside.guard.counters"].Counters.end_step = None
    if step >= 30 and "waits" in words:
        pathlib.Path("waiting").touch()
        save_slowly() if "saves" in words else time.sleep(0.02)
weights = b"".join(own.numpy().tobytes() for own in model.state_dict().values())
print("signals", [int(own) for own in got], "weights", hashlib.sha256(weights).hexdigest())
if "dies" in words:
    os.kill(os.getpid(), signal.SIGTERM)
sys.exit(7 if "fails" in words else 0)
