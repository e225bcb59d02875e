"""https://github.com/jeromerony/Progressive_Growing_of_GANs-PyTorch/issues/6

A resume replaces the networks with `torch.load` after the optimizers were made, so these hold the
old parameters and the loaded weights never change.

To name it: after the resume, the weights that get gradients are in no optimizer, or never change.

The fault is in the reporter's own code, and its cause is read from that code and the symptom. Run
it once, and then again with `resume`. The optimizers and the random state are restored too, so that
the twin loses nothing.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

healthy = "healthy" in sys.argv
torch.manual_seed(0)
G = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 8))
D = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
optimizers = [torch.optim.Adam(net.parameters(), lr=1e-3, betas=(0.0, 0.99)) for net in (G, D)]
done = 0
if "resume" in sys.argv:
    saved = torch.load("out/step-2.pth", weights_only=False)
    if healthy:
        G.load_state_dict(saved["G"].state_dict())
        D.load_state_dict(saved["D"].state_dict())
    else:
        G, D = saved["G"], saved["D"]
    for optimizer, state in zip(optimizers, saved["optimizers"]):
        optimizer.load_state_dict(state)
    torch.set_rng_state(saved["random"])
    done = 2
start = G[0].weight.detach().clone()
for step in range(done + 1, 9):
    real, fake = torch.randn(16, 8) + 1, G(torch.randn(16, 4))
    D.requires_grad_(True).zero_grad()
    (F.softplus(-D(real)) + F.softplus(D(fake.detach()))).mean().backward()
    optimizers[1].step()
    D.requires_grad_(False)
    G.zero_grad()
    F.softplus(-D(fake)).mean().backward()
    optimizers[0].step()
    if step == 2:
        os.makedirs("out", exist_ok=True)
        states = [optimizer.state_dict() for optimizer in optimizers]
        torch.save(
            {"G": G, "D": D, "optimizers": states, "random": torch.get_rng_state()},
            "out/step-2.pth",
        )
print(f"MEASURE from step {done + 1} on, the generator moved by {(G[0].weight - start).norm():.3f}")
