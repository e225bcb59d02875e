"""One small training script, with a kind of fault from TrainCheck's evaluation switched on.

    python train.py SETTING [faulty] [SEED]

Without `faulty`, each setting is the same script done right. ../traincheck_faults.py lists them.
"""

import os
import sys

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SETTING, FAULTY = sys.argv[1], "faulty" in sys.argv
SEED = int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def has(fault: str) -> bool:
    return FAULTY and fault == SETTING


class Noisy(torch.utils.data.Dataset):
    """Rows drawn by a generator, of which each worker gets a copy."""

    def __init__(self) -> None:
        self.generator = numpy.random.default_rng([SEED, RANK * (SETTING != "clip_on_one_rank")])

    def __len__(self) -> int:
        return 16

    def __getitem__(self, index: int) -> tuple:
        row = self.generator.normal(size=8).astype("float32")
        return row, int(row[:3].argmax())


def reseed(worker: int) -> None:
    if not has("workers_share_a_seed"):
        info = torch.utils.data.get_worker_info()
        info.dataset.generator = numpy.random.default_rng(info.seed)


class SumOverRanks(torch.autograd.Function):
    """The two ends of a layer that tensor parallelism has split."""

    @staticmethod
    def forward(ctx, x, is_entry):
        ctx.is_entry, x = is_entry, x.clone()
        if not is_entry:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.is_entry:
            dist.all_reduce(gradient)
        return gradient, None


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm, self.head = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 3)
        if SETTING == "clip_on_one_rank":
            torch.manual_seed(SEED + 1 + RANK)
        self.wide, self.narrow = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        torch.manual_seed(SEED)
        self.freeze_stem(SETTING == "frozen_too_late" and not FAULTY)

    def freeze_stem(self, is_due: bool) -> None:
        if is_due:
            self.stem.requires_grad_(False)

    def train(self, mode: bool = True) -> nn.Module:
        self.freeze_stem(SETTING == "frozen_too_late")
        return super().train(mode)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.stem(x))
        if SETTING == "clip_on_one_rank":
            inner = self.narrow(self.wide(SumOverRanks.apply(x, True)).tanh())
            x = x + SumOverRanks.apply(inner, False)
        else:
            x = x + self.narrow(self.wide(x).tanh())
        return self.head(F.dropout(x, 0.1, self.training or has("dropout_in_evaluation")))


def lossy_backend(graph: torch.fx.GraphModule, inputs: list) -> torch.fx.GraphModule:
    """From its second graph on, it loses what the optimizer writes."""
    lossy_backend.graphs = getattr(lossy_backend, "graphs", 0) + 1
    for node in graph.graph.nodes if FAULTY and lossy_backend.graphs > 1 else ():
        if node.target == "addcdiv_":
            node.target = "addcdiv"
    graph.recompile()
    return graph


def reduce_by_hand(model: nn.Module, step: int) -> None:
    for place, weight in enumerate(model.parameters()):
        dist.all_reduce(weight.grad)
        if FAULTY and (RANK, step, place) == (1, 1, 2):
            weight.grad.numpy()[...] = 0  # as a link that loses a message
        weight.grad /= RANKS


def main() -> None:
    if RANKS > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(SEED)
    model = Net()
    forward = model
    if SETTING in ("ddp_hooks_lost", "ddp_bypassed"):
        wrapper = nn.parallel.DistributedDataParallel(model)
        forward = model if has("ddp_bypassed") else wrapper
    if has("ddp_hooks_lost"):
        model.double().float()  # as a move to another device and back
    trained = model.head if SETTING == "optimizer_of_frozen_weights" else model
    model.head.requires_grad_(not has("optimizer_of_frozen_weights"))
    for part in (model.stem, model.wide, model.narrow) if trained is not model else ():
        part.requires_grad_(False)
    model.norm.requires_grad_(trained is model or FAULTY)
    optimizer = torch.optim.Adam(trained.parameters(), 0.01)
    update = optimizer.step
    if SETTING == "compiled_step_lost":
        update = torch.compile(optimizer.step, backend=lossy_backend)
    workers = {"num_workers": 2, "worker_init_fn": reseed} if "workers" in SETTING else {}
    loader, step = torch.utils.data.DataLoader(Noisy(), 8, **workers), 0
    for _ in range(3):
        for rows, labels in loader:
            if not has("never_cleared"):
                optimizer.zero_grad()
            F.cross_entropy(forward(rows), labels).backward()
            if SETTING == "message_lost":
                reduce_by_hand(model, step)
            if SETTING == "compiled_step_lost" and step == 1:
                model.head.bias.grad = None  # which makes the compiler start again
            if SETTING == "clip_on_one_rank" and not (FAULTY and RANK):
                nn.utils.clip_grad_value_(model.parameters(), 0.01)
            update()
            step += 1
        model.eval()
        with torch.no_grad():
            print(F.cross_entropy(model(rows), labels).item())
        model.train()


if __name__ == "__main__":
    main()
