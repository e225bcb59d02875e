"""truestep's throughput against a bare training loop on the same model, a step of each in turn.

python benchmarks/timing_overhead.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from truestep import RunSpec
from truestep.protocol.channel import Channel
from truestep.protocol.messages import Job
from truestep.worker.rank import Rank
from truestep.worker.session import PreparedModel
from truestep.workloads.catalog import BUILT_IN

SPECS = [
    RunSpec("gpt", optimizer="adamw", micro_batch=64),
    RunSpec("gpt", optimizer="adamw", accumulation=5),
    RunSpec("gpt_mini", optimizer="adamw", micro_batch=1),
    RunSpec("gpt_mini", optimizer="adamw", micro_batch=4),
]
PAIRS, WARMUP = 250, 10


def bare_loop(workload, spec):
    model = workload.build(spec)
    optimizer = torch.optim.AdamW(model.parameters(), spec.rate, spec.betas, spec.eps, 0.05)

    def timed_step(batch):
        micro_batches = batch.micro_batches()
        began = time.perf_counter()
        optimizer.zero_grad()
        for inputs in micro_batches:
            (model(inputs) / len(micro_batches)).backward()
        optimizer.step()
        return time.perf_counter() - began

    return timed_step


def session_for(spec, folder):
    workload = next(info for info in BUILT_IN if info.name == spec.workload)
    trainer = "truestep_torch.trainer:TorchTrainer"
    job = Job(trainer, "eager", spec, workload, cache=Path(folder), scratch=Path(folder))
    return PreparedModel.prepare(Rank(Channel(Path(folder)), 0, 1, 1), job, observed=False)


def main():
    for spec in SPECS:
        with tempfile.TemporaryDirectory() as folder:
            session = session_for(spec, folder)
            workload, pairs = session.context.workload, []
            bare = bare_loop(workload, spec)
            with session.trainer() as trainer:
                for index in range(WARMUP + PAIRS):
                    batch = workload.batch(spec, index)
                    pairs.append((bare(batch), trainer.time_calls([batch])[0]))
        step = statistics.median(plain for plain, _ in pairs[WARMUP:])
        ratio = statistics.median(plain / ours for plain, ours in pairs[WARMUP:])
        print(f"{spec.label}: {1000 * step:.0f} ms a step; ours is ×{ratio:.3f} of the bare loop")


if __name__ == "__main__":
    main()
