"""Does the check of pieces cry wolf, and how small an error does it catch?

    python benchmarks/piece_alarms.py [--first-seed 0] [--seeds 5] [KERNEL ...]

Each kernel is wrapped in an `autograd.Function` in three ways: with its operators in sight, hidden
from the dispatcher as a Triton kernel is, and hidden with results that vary from call to call. The
healthy ones must raise no alarm, on inputs of several sizes and scales. Their gradients are then
made too large, by more and more. The exit status is 1 if there is any alarm or gap.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import sys

import torch
import torch.nn.functional as F
from torch.utils._mode_utils import no_dispatch

from truestep.capture.pieces.context import Host
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.patches import following
from truestep.capture.pieces.piece import Place
from truestep.engine.checks.backward.judge import PieceJudge

WIDTH = 64
ERRORS = (0.0002, 0.0005, 0.002, 0.005, 0.01, 0.02, 0.05, 0.2)
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORMS = ("in sight", "hidden", "varying")


def attention(x, y, _):
    query, key = (t.view(1, -1, 2, WIDTH // 2).transpose(1, 2) for t in (x, y))
    return F.scaled_dot_product_attention(query, key, key.roll(1, -1), is_causal=True)


def head_and_loss(x, _, weight):
    return F.cross_entropy(x @ weight.T, torch.arange(len(x)) % len(weight))


# Each takes two activations and a weight, and uses some of them.
KERNELS = {
    "silu": lambda x, y, w: F.silu(x),
    "relu": lambda x, y, w: x.relu(),
    "relu squared": lambda x, y, w: x.relu().square(),
    "swiglu": lambda x, y, w: F.silu(x) * y,
    "clamp": lambda x, y, w: x.clamp(-1, 1),
    "rms norm": lambda x, y, w: x * x.square().mean(-1, True).add(1e-6).rsqrt() * w[0],
    "layer norm": lambda x, y, w: F.layer_norm(x + y, (WIDTH,), w[0], w[1]),
    "softmax": lambda x, y, w: x.softmax(-1),
    "linear": lambda x, y, w: x @ w.T,
    "top two": lambda x, y, w: x.topk(2).values,
    "attention": attention,
    "head and loss": head_and_loss,
}


def function(kernel, form, factor):
    noise = torch.Generator().manual_seed(0)

    def narrowed(wide, dtype):
        if form == "varying":
            shift = torch.rand(wide.shape, generator=noise) - 0.5
            wide = wide * (1 + 2 * shift * max(torch.finfo(dtype).eps / 2, 2.0**-22))
        return wide.to(dtype)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            if form == "in sight":
                return kernel(*(own.float() for own in inputs)).to(inputs[0].dtype)
            with no_dispatch():
                return narrowed(kernel(*(own.float() for own in inputs)), inputs[0].dtype)

        @staticmethod
        def backward(ctx, gradient):
            with no_dispatch(), torch.enable_grad():
                wide = [own.detach().float().requires_grad_() for own in ctx.saved_tensors]
                found = GRAD(kernel(*wide), wide, gradient.float(), allow_unused=True)
                return tuple(
                    g if g is None else narrowed(g * factor, gradient.dtype) for g in found
                )

    return Kernel


GRAD = torch.autograd.grad


def judged(name, form, dtype, factor, seed):
    """The pieces of one call. The seed also chooses its size, and the scale of its inputs."""
    torch.manual_seed(seed)
    rows, scale = (256, 16, 64, 2)[seed % 4], (1.0, 0.1, 3.0)[seed % 3]
    sizes = (rows, scale), (rows, scale), (WIDTH, 0.2)
    inputs = [(torch.randn(n, WIDTH) * by).to(dtype).requires_grad_() for n, by in sizes]
    judge = PieceJudge(1 << 33, lambda: 1)
    with following(Follower(Host(judge, lambda _: None, Place, 1 << 33))):
        result = function(KERNELS[name], form, factor).apply(*inputs)
        result.backward(torch.randn_like(result))
    return judge.take()


def is_caught(pieces):
    return bool(pieces.verdict.findings or pieces.warnings.findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", nargs="*", default=list(KERNELS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=5)
    asked = parser.parse_args()
    seeds = range(asked.first_seed, asked.first_seed + asked.seeds)
    alarms, trials, smallest = 0, 0, collections.defaultdict(dict)
    for name, form, word in itertools.product(asked.kernels, FORMS, TYPES):
        for seed in seeds:
            pieces, trials = judged(name, form, TYPES[word], 1.0, seed), trials + 1
            if is_caught(pieces) or pieces.gaps:
                alarms += 1
                found = [*pieces.verdict.findings, *pieces.warnings.findings]
                said = [(f.error, f.limit) for f in found] or pieces.gaps
                print(f"ALARM in {name}, {form}, {word}, seed {seed}: {said}")
        usual = 12 * asked.first_seed  # 256 rows, at a scale of 1
        caught = (e for e in ERRORS if is_caught(judged(name, form, TYPES[word], 1 + e, usual)))
        smallest[name][form, word] = f"{100 * next(caught, float('inf')):g}%"
    print(f"| Smallest error caught in {' / '.join(TYPES)} | {' | '.join(FORMS)} |")
    for name, row in smallest.items():
        cells = (" / ".join(row[form, word] for word in TYPES) for form in FORMS)
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"{alarms} alarms or gaps in {trials:,} healthy calls")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
