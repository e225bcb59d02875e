"""Calling each random operator on the target's device, and keeping what it drew."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from truestep.capture.tape.calls import gist
from truestep.codec import encode
from truestep.errors import Unsupported
from truestep.protocol.chance import DRAWS, Draw, DrawLog, Drawn
from truestep.protocol.messages import Job
from truestep.protocol.tensorfile import write_tensors
from truestep.trace import TraceFile
from truestep.worker.kernels.inside import in_forward
from truestep.worker.rank import Rank
from truestep.worker.record import recording
from truestep.workloads.base import derive_seed
from truestep.workloads.kernels.drawing import SEEDED_ROWS, caller, controls, take_draws
from truestep.workloads.kernels.random_calls import DRAWINGS
from truestep.workloads.kernels.substitutes import REFUSALS
from truestep.workloads.kernels.tour import without_autocast


def draw(this: Rank, job: Job, request: Draw) -> TraceFile:
    due: list[Path] = []

    def in_the_step(device: torch.device) -> None:
        if due:
            with without_autocast():
                write_draws(due.pop(), device, job.spec.seed, this.doing)

    fit = functools.partial(in_forward, work=in_the_step)
    with recording(this, job, request.plan, request.folder, fit) as writer:
        writer.begin()
        # Not before, since a trainer may try the model as it starts. All ranks have one kernel.
        due += [request.folder] * (this.rank == 0)
        writer.train()
        if due:
            raise Unsupported("its steps do not run the model's forward pass in Python")
        return writer.finish()


def write_draws(
    folder: Path,
    device: torch.device,
    seed: int,
    doing: Callable[[str], Any] = contextlib.nullcontext,
) -> None:
    steer, drawn, tensors = controls(device), [], {}
    for place, (key, drawing) in enumerate(DRAWINGS.items()):
        own_seed, status, reason = derive_seed("draws", seed, key), "", ""
        try:
            with doing(f"drawing from {drawing.operator} in {drawing.dtype}"):
                draws = take_draws(drawing, device, own_seed, steer)
            tensors.update({f"{place}/{name}": own for name, own in draws.items()})
        except ArithmeticError as error:
            status, reason = "not_judged", str(error)
        except (*REFUSALS, AssertionError) as error:
            status, reason = "refused", f"the device refused it ({gist(error)})"
        drawn.append(Drawn(key, own_seed, status, reason))
    log = DrawLog(device.type, tuple(steer), tuple(drawn), dict(_parts(device)))
    write_tensors(folder / f"{DRAWS}.safetensors", tensors)
    (folder / f"{DRAWS}.json").write_text(json.dumps(encode(log)), encoding="utf-8")


def _parts(device: torch.device) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Which random operators each call makes. Only the profiler sees inside a kernel."""
    calls = {own.call: own for own in reversed(list(DRAWINGS.values()))}
    calls = {call: dataclasses.replace(own, layout="contiguous") for call, own in calls.items()}
    names = {own.operator for own in calls.values()}

    def below(event: Any) -> set[str]:
        return {event.name.replace("::", ".")}.union(*map(below, event.cpu_children))

    with contextlib.suppress(*REFUSALS):  # then each wrong operator is named by itself
        with torch.autograd.profiler.profile() as profile:
            for call, drawing in calls.items():
                with contextlib.suppress(Exception), torch.autograd.profiler.record_function(call):
                    caller(drawing, device, SEEDED_ROWS)()
        for event in profile.function_events:
            if event.name in calls:
                yield event.name, tuple(sorted(below(event) & names - {calls[event.name].operator}))
