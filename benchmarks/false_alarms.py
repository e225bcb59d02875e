"""Does the method cry wolf? Healthy runs on other kernels than the reference's, over many seeds.

    python benchmarks/false_alarms.py [--seeds 200] [--only resnet-bf16]

Each seed is judged as the loss-match suite judges it. In bf16, odd seeds keep their weights in
bf16 and even seeds use autocast. The exit status is 1 if there is any alarm.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import ResNetConfig, ResNetForImageClassification

from truestep import Numerics, RunSpec, Trace, Verdict, Workload, WorkloadInfo
from truestep.channel import Channel
from truestep.host.station import new_plan
from truestep.reference.model import CpuModel
from truestep.reference.replay import judge_buffers, judge_gradients
from truestep.reference.states import tensors
from truestep.reference.updates import judge_updates
from truestep.worker.record import record
from truestep.worker.serve import Rank
from truestep.workloads.catalog import BUILT_IN
from truestep.workloads.hugging_face import token_loss
from truestep_torch.trainer import TorchTrainer

NARROW = ("storage", "buffers", "compute", "accumulation", "optimizer")


class ResNet(Workload):
    """Convolutions, BatchNorm, ReLU and max pooling, on images of 3×64×64."""

    smooth = False

    def module(self, spec):
        config = ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16, 32], depths=[1, 1, 1], layer_type="basic"
        )
        config.num_labels = 10
        return ResNetForImageClassification(config)

    def rows(self, count, index, generator):
        return {
            "pixels": torch.randn(count, 3, 64, 64, generator=generator),
            "labels": torch.randint(10, (count,), generator=generator),
        }

    def loss(self, forward, inputs):
        pixels = inputs["pixels"].to(next(forward.args[0].parameters()).dtype)
        return token_loss(forward(pixels).logits, inputs["labels"])


class OtherKernels(TorchTrainer):
    """Fused attention, and convolutions with oneDNN where the reference has none, or the reverse.

    Without AVX-512, torch never gives oneDNN a bf16 convolution. So in bf16 this trainer hands
    it the rounded values in float32, channels last, and rounds the result, as a GPU would.
    """

    def __init__(self, model, spec, context):
        narrow = spec.precision == "bf16" and spec.seed % 2 == 1
        if spec.workload == "bert":
            model.set_attn_implementation("sdpa")
        for layer in model.modules() if spec.precision == "bf16" else ():
            if isinstance(layer, torch.nn.Conv2d):
                layer.forward = functools.partial(convolve_in_float32, layer)
        super().__init__(model.bfloat16() if narrow else model, spec, context)
        if narrow:
            self.numerics = Numerics(**dict.fromkeys(NARROW, "bf16"))

    def step(self, batch):
        torch.backends.mkldnn.enabled = self.spec.precision == "bf16"
        try:
            return super().step(batch)
        finally:
            torch.backends.mkldnn.enabled = True


def convolve_in_float32(layer, images):
    images = images.bfloat16().float().contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=False):
        return layer._conv_forward(images, layer.weight.bfloat16().float(), None).bfloat16()


MODELS = {
    "bert": (BUILT_IN[0], RunSpec("bert", optimizer="adamw", accumulation=3), 3),
    "resnet": (
        WorkloadInfo("resnet", "", "__main__:ResNet", traits=("buffers",)),
        RunSpec("resnet", optimizer="momentum", micro_batch=16),
        2,
    ),
}


def run(info, spec, steps, folder):
    job = {
        "trainer": "__main__:OtherKernels",
        "config": "eager",
        "features": ["gradients"],
        "options": {},
        "data": {},
        "spec": spec.to_json(),
        "workload": dataclasses.asdict(info),
        "cache": str(folder),
        "scratch": str(folder),
    }
    part = record(Rank(Channel(folder), 0, 1, 1), job, {**new_plan(steps), "folder": str(folder)})
    (folder / "trace.json").write_text(json.dumps({**part, "resumed_from": None}))
    return CpuModel(Trace.read(folder), threads=1)


def differs_from_the_twin(cpu):
    """A run that equals the twin bit for bit would pass without testing the method."""
    step = cpu.trace.steps[0]
    twin = cpu.replay(tensors(step.before, "weights"), cpu.batch(step.batch), twin=0).gradients
    shown = tensors(step.after, "gradients")
    return any(not torch.equal(shown[name].float(), twin[name]) for name in twin)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", nargs="*", metavar="MODEL-PRECISION")
    arguments = parser.parse_args()
    print("run          seeds  other bits  steps  alarms  judged  nudged twins a step  seconds")
    failed = False
    for name, (info, base, steps) in MODELS.items():
        for precision in ("fp32", "bf16"):
            if arguments.only and f"{name}-{precision}" not in arguments.only:
                continue
            began, total, alarms, other_bits = time.monotonic(), Verdict(), 0, 0
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
                with tempfile.TemporaryDirectory() as folder:
                    cpu = run(
                        info, base.replace(precision=precision, seed=seed), steps, Path(folder)
                    )
                    other_bits += differs_from_the_twin(cpu)
                    verdicts = [judge_gradients(cpu), judge_updates(cpu)]
                    verdicts += [judge_buffers(cpu)] if "buffers" in info.traits else []
                for verdict in verdicts:
                    total.absorb(verdict)
                if findings := [f for verdict in verdicts for f in verdict.findings]:
                    alarms += 1
                    print(f"  seed {seed}: {findings[0]}", flush=True)
            count = arguments.seeds * steps
            print(
                f"{name + '-' + precision:<12} {arguments.seeds:>5} {other_bits:>11} {count:>6} "
                f"{alarms:>7} {total.judged / (total.judged + total.blind):>7.0%} "
                f"{total.twins / count:>20.2f} {time.monotonic() - began:>8.0f}",
                flush=True,
            )
            failed |= alarms > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
