"""Does the check of random operators cry wolf, what does it catch, and what does a soak cost?

    python benchmarks/chance.py [--seeds 14]

Odd seeds run on torch's kernels. Even ones run on another right generator: numpy's Philox, whose
uniform numbers have only the result's bits. The exit status is 1 for any alarm.
"""

import argparse
import collections
import contextlib
import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep import RunSpec
from truestep.engine.measure.chance import try_draws
from truestep.protocol.chance import SoakCalls, SoakSteps
from truestep.protocol.channel import Channel
from truestep.protocol.messages import Job
from truestep.protocol.requests import TimeSteps
from truestep.worker.chance.soak_calls import soak_calls
from truestep.worker.chance.soak_steps import soak_steps
from truestep.worker.rank import Rank
from truestep.worker.timing import time_steps
from truestep.workloads.base import derive_seed
from truestep.workloads.catalog import BUILT_IN
from truestep.workloads.kernels.drawing import controls, take_draws
from truestep.workloads.kernels.random_calls import DRAWINGS
from truestep_torch.plugin import CPU

DEVICE = torch.device("cpu")
SIZES = (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
FAULTS = {
    "a normal's spread": ("normal_", "blank().normal_(0.75, 2.5 * (1 - {}), **g)"),
    "a normal's mean, in spreads": ("normal_", "blank().normal_(0.75 + 2.5 * {}, 2.5, **g)"),
    "a uniform's range": ("uniform_", "blank().uniform_(-1.5, 4 - 5.5 * {}, **g)"),
    "a rate of 0.3": ("bernoulli_", "blank().bernoulli_(0.3 + {}, **g)"),
    "the share of a mask that repeats": (
        "bernoulli_",
        "(lambda m: m.where(torch.rand(size) > {}, m.roll(7, 0)))(blank().bernoulli_(0.3))",
    ),
    "a Poisson rate": ("poisson", "torch.poisson(given(0.5, 6, 40) * (1 + {}), **g)"),
}


class Philox(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name not in ("uniform_", "normal_", "bernoulli_", "exponential_"):
            return func(*args, **kwargs)
        x, *rest = args
        key = int(torch.randint(1 << 62, (), generator=kwargs.get("generator")))
        source = numpy.random.Generator(numpy.random.Philox(key))
        step = torch.finfo(x.dtype if x.is_floating_point() else torch.float32).eps / 2
        u = (torch.from_numpy(source.random(x.shape)) / step).floor() * step
        if name == "uniform_":
            return x.copy_(u.to(x.dtype) * (rest[1] - rest[0]) + rest[0])
        if name == "normal_":
            return x.copy_(torch.special.ndtri(u + step / 2).to(x.dtype) * rest[1] + rest[0])
        return x.copy_(u < rest[0] if name == "bernoulli_" else -torch.log1p(-u) / rest[0])


def worst_of(drawing, seed, kernels=contextlib.nullcontext):
    with kernels():
        draws = take_draws(drawing, DEVICE, seed, controls(DEVICE))
    return max(try_draws(draws, drawing.law, drawing.dtype), key=lambda tested: tested.excess)


def false_alarms(seeds):
    closest, alarms, count = collections.defaultdict(float), 0, 0
    for seed in range(seeds):
        kernels = contextlib.nullcontext if seed % 2 else Philox
        for key, drawing in DRAWINGS.items():
            with contextlib.suppress(NotImplementedError):  # the CPU lacks a few in 16 bits
                worst, count = worst_of(drawing, derive_seed(seed, key), kernels), count + 1
                closest[worst.test] = max(closest[worst.test], round(worst.excess, 2))
                if worst.excess > 1:
                    alarms += 1
                    print(f"ALARM at seed {seed}, {key}: {worst.words}")
    print(f"{alarms} alarms in {count:,} calls at {seeds} seeds; closest: {dict(closest)}")
    return alarms


def smallest_faults():
    for fault, (operator, call) in FAULTS.items():
        found = []
        for dtype in "float32", "bfloat16":
            own = (d for d in DRAWINGS.values() if (d.operator[5:], d.dtype) == (operator, dtype))
            right = max(own, key=lambda drawing: drawing.rows)
            wrong = {size: dataclasses.replace(right, call=call.format(size)) for size in SIZES}
            caught = (s for s in SIZES if all(worst_of(wrong[s], n).excess > 1 for n in range(5)))
            size = next(caught, None)
            found.append(f"{size:.1%} in {dtype}" if size else f"over {SIZES[-1]:.0%} in {dtype}")
        print(f"{fault}: caught at 5 of 5 seeds from {', '.join(found)}")


def soak_cost(folder):
    info = next(info for info in BUILT_IN if info.name == "gpt")
    job = Job(CPU.trainer, "eager", RunSpec("gpt", lr=0.0), info, folder, folder, ())
    this, count = Rank(Channel(folder), 0, 1, 1), 200
    time_steps(this, job, TimeSteps(2, 2, False))

    def cpu_seconds(handler, request):
        began = time.process_time()
        return handler(this, job, request), time.process_time() - began

    plain = cpu_seconds(time_steps, TimeSteps(1, count - 1, False))[1]
    steps = cpu_seconds(soak_steps, SoakSteps(folder, count, False))[1]
    print(f"a repeated step of gpt takes {steps / plain:.2f} times a plain one")
    soaked, calls = cpu_seconds(soak_calls, SoakCalls(folder, count, 0))
    least = min(soaked.tries.values())
    print(f"repeating each kind of call once takes {calls / least / plain * count:.2f} plain steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=14)
    torch.set_num_threads(1)
    alarms = false_alarms(parser.parse_args().seeds)
    smallest_faults()
    with tempfile.TemporaryDirectory() as folder:
        soak_cost(Path(folder))
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
