"""A small training script for `truestep watch`. Its words switch on a fault or a habit."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

WORDS = sys.argv[1:]


def value(name, default):
    return next(
        (type(default)(w.partition("=")[2]) for w in WORDS if w.startswith(f"{name}=")), default
    )


class SlowToSave:
    """`torch.save` stays inside it until the test lets it go."""

    def __reduce__(self):
        Path("saving").touch()
        while not Path("let_go").exists():
            time.sleep(0.05)
        return int, ()


def rows(rank, ranks):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(1 << 15, 6, generator=generator)[rank::ranks]
    data = torch.utils.data.TensorDataset(inputs, (inputs[:, :2].sum(1) > 0).long())
    first = 8 * value("from", 0)
    options = {"num_workers": 2, "multiprocessing_context": "fork"} if "workers" in WORDS else {}
    return torch.utils.data.DataLoader(
        data, 8 // value("split", 1) // ranks, sampler=range(first, len(data)), **options
    )


def hogwild():
    model = nn.Linear(6, 2).share_memory()

    def work():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, labels in rows(0, 1):
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(2):
        torch.multiprocessing.get_context("fork").Process(target=work).start()


def train(rank=0, ranks=1, store=None):
    if ranks > 1:
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    plain = model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(plain)
        model = plain if "bypass" in WORDS else model
    if "compile" in WORDS:
        model = torch.compile(model, backend="aot_eager")
    stepped = plain[0] if "forgotten" in WORDS else plain
    optimizer = torch.optim.SGD(stepped.parameters(), lr=value("rate", 0.1), momentum=0.9)
    if start := value("from", 0):
        saved = torch.load(f"step{start}.pt")
        plain.load_state_dict(saved["model"])
        if "no_momentum" not in WORDS:
            optimizer.load_state_dict(saved["optimizer"])
    batches, split = iter(rows(rank, ranks)), value("split", 1)
    for step in range(start + 1, value("steps", 4000) + 1):
        for _ in range(split):
            inputs, labels = next(batches)
            (nn.functional.cross_entropy(model(inputs), labels) / split).backward()
        if "idle" not in WORDS:
            optimizer.step()
        if "stale" not in WORDS:
            plain.zero_grad()
        print(f"step {step} is done")
        if step == value("crash", 0) and rank == ranks - 1:
            raise ValueError("the corpus has a hole")
        if step == value("give_up", 0):
            raise SystemExit(7)
        if step == value("killed", 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == value("save", 0):
            state = {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(
                {**state, "slow": SlowToSave()} if "slow" in WORDS else state, f"step{step}.pt"
            )
            Path("saved").touch()
        if step == value("hang", 0):
            Path("hanging").touch()
            time.sleep(600)
    Path("finished").touch()


if __name__ == "__main__":
    began = time.monotonic()
    while "late" in WORDS and time.monotonic() - began < 4:
        pass
    if "daemon" in WORDS:
        subprocess.Popen(["sleep", "600"], start_new_session=True)
    if "spawn" in WORDS:
        torch.multiprocessing.spawn(train, (2, f"file://{Path('store').resolve()}"), nprocs=2)
    elif "hogwild" in WORDS:
        hogwild()
    elif "threaded" in WORDS:
        threading.Thread(target=train).start()
    elif "SLURM_PROCID" in os.environ:
        place = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
        train(*place, f"file://{Path('store').resolve()}")
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
