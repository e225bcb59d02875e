"""The jobs that `guard_cost.py` times: a small GPT, whose size sets the length of a step.

    python benchmarks/guard_jobs.py WIDTH LAYERS STEPS [compile] [evaluate]

The first rank writes the seconds of each step, and a digest of the weights, to the file `$TIMES`.
"""

import array
import hashlib
import itertools
import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WORDS, LENGTH, ROWS = 512, 64, 4


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(*wide)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.mix(self.first(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def main(width: int, layers: int, steps: int) -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    blocks = (Layer(width) for _ in range(layers))
    ends = nn.LayerNorm(width), nn.Linear(width, WORDS)
    model = plain = nn.Sequential(nn.Embedding(WORDS, width), *blocks, *ends)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(dist.get_rank())
    model = torch.compile(model) if "compile" in sys.argv else model
    clock = array.array("d", [time.perf_counter()])
    for step in range(steps):
        text = torch.randint(WORDS, (ROWS, LENGTH + 1))
        F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if "evaluate" in sys.argv and step % 100 == 99:
            with torch.no_grad():
                plain.eval()(text[:, :-1])
            plain.train()
        clock.append(time.perf_counter())
    if not int(os.environ.get("RANK", "0")):
        weights = b"".join(own.detach().numpy().tobytes() for own in plain.parameters())
        seconds = [round(later - earlier, 6) for earlier, later in itertools.pairwise(clock)]
        with open(os.environ.get("TIMES", os.devnull), "w") as file:
            json.dump({"seconds": seconds, "weights": hashlib.sha256(weights).hexdigest()}, file)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]))
