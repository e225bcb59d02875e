"""truestep's throughput against a bare training loop on the same model, turn and turn about.

python benchmarks/timing_overhead.py
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import torch

from truestep import RunSpec
from truestep.channel import Channel
from truestep.worker.serve import Rank
from truestep.worker.session import use_threads
from truestep.worker.timing import time_steps
from truestep.workloads.base import open_workload
from truestep.workloads.catalog import BUILT_IN

SPECS = [
    RunSpec("gpt", optimizer="adamw", micro_batch=64),
    RunSpec("gpt", optimizer="adamw", accumulation=5),
    RunSpec("gpt_mini", optimizer="adamw", micro_batch=1),
    RunSpec("gpt_mini", optimizer="adamw", micro_batch=4),
]
TURNS, WARMUP, ROUNDS = 80, 2, 5


def bare(info, spec):
    workload = open_workload(info)
    model = workload.build(spec)
    use_threads(model, 1)
    optimizer = torch.optim.AdamW(model.parameters(), spec.rate, spec.betas, spec.eps, 0.05)
    batches = [workload.batch(spec, index).micro_batches() for index in range(WARMUP + ROUNDS)]
    seconds = []
    for micro_batches in batches:
        began = time.perf_counter()
        optimizer.zero_grad()
        for inputs in micro_batches:
            (model(inputs) / len(micro_batches)).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[WARMUP:])


def ours(info, spec, folder):
    job = {
        **dict.fromkeys(("cache", "scratch"), folder),
        "trainer": "truestep_torch.trainer:TorchTrainer",
        "config": "eager",
        "options": {},
        "data": {},
        "start_from": None,
        "spec": spec.to_json(),
        "workload": dataclasses.asdict(info),
    }
    timed = time_steps(Rank(Channel(Path(folder)), 0, 1, 1), job, WARMUP, ROUNDS, on_host=False)
    return statistics.median(timed["step_seconds"])


def main():
    with tempfile.TemporaryDirectory() as folder:
        for spec in SPECS:
            info = next(info for info in BUILT_IN if info.name == spec.workload)
            turns = [(bare(info, spec), ours(info, spec, folder)) for _ in range(TURNS)]
            step = statistics.median(plain for plain, _ in turns)
            ratio = statistics.median(plain / timed for plain, timed in turns)
            print(
                f"{spec.label}: {1000 * step:.0f} ms a step; ours is ×{ratio:.3f} of the bare loop"
            )


if __name__ == "__main__":
    main()
