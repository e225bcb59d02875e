"""Passes of a user's model that show how it can be recomputed, and what it cannot do."""

from __future__ import annotations

import dataclasses
import math
import random
from typing import Callable, Mapping, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from truestep.spec import RunSpec
from truestep.workloads.base import Layout, Workload
from truestep.workloads.recompute import (
    is_inside,
    recompute_blocks,
    switches,
    watch_recompute,
    way_argument,
)

_SAME = 1e-4
_BATCHES_TRIED = 8


def seed_everything(seed: int) -> None:
    for seeder in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
        seeder(seed)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def raises_in_plain_torch(workload: Workload, spec: RunSpec, error: BaseException) -> bool:
    """Whether the model raises that in the spec's 16 bits with no stack, on the CPU."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[spec.precision]
    for is_cast in (False, True):
        try:
            model = workload.build(spec).to(dtype if is_cast else torch.float32)
            for index in range(_BATCHES_TRIED):
                for micro in workload.batch(spec, index).micro_batches():
                    with torch.autocast("cpu", dtype, enabled=not is_cast):
                        loss = model(micro)
                    loss.backward()
        except Exception as own:
            if first_line(own) == first_line(error):
                return True
    return False


class Size(NamedTuple):
    norm: float
    density: float
    """The share of its elements that are not zero."""


def gradient_sizes(model: nn.Module) -> dict[str, Size]:
    """Of the parameters that have a gradient, which is then cleared."""
    sizes = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            gradient = parameter.grad.to_dense()
            density = int(gradient.count_nonzero()) / max(1, gradient.numel())
            sizes[name] = Size(float(gradient.norm()), density)
    model.zero_grad(set_to_none=True)
    return sizes


@dataclasses.dataclass
class RecomputeTrials:
    build: Callable[[], nn.Module]
    inputs: Mapping[str, Tensor]
    sizes: Mapping[str, Size]
    """Of the gradients that a new model gets from `inputs` with seed 0, without recompute."""

    def choose(self, layout: Layout) -> tuple[Layout, str]:
        """The layout with the model's switches if they act, and why recompute is out, if it is.

        What goes wrong in the backward pass under a model's own switch is a fault, for the cases to
        report. What goes wrong only because truestep wrapped a block is not the stack's fault, nor
        the model's.
        """
        model = self.build()
        found = switches(model)
        whole = [name for name in found if way_argument(model.get_submodule(name))]
        only_switches = dataclasses.replace(layout, blocks=(), switches=found)
        try:
            acts = bool(found) and self._acts(model, only_switches, layout)
        except Exception as error:  # as under prefix tuning, whose cache the switch drops
            return layout, f"with its own switch on, its forward pass raises {first_line(error)}"
        if acts:
            layout = dataclasses.replace(layout, switches=found)
            if all(is_inside(block, whole) for block in layout.blocks):
                return layout, ""
        del model
        # A switch that takes no way is left alone when reentrant recompute is asked for.
        for reentrant in (True,) if layout.switches else (False, True):
            if why := self._what_goes_wrong(layout, reentrant):
                return layout, why
        return layout, ""

    def _acts(self, model: nn.Module, only_switches: Layout, layout: Layout) -> bool:
        rerun = watch_recompute(model, layout.blocks)
        try:
            recompute_blocks(model, only_switches)
        except (ValueError, TypeError, NotImplementedError, AssertionError):
            return False  # the ways in which libraries say that a model has no such switch
        loss = model(self.inputs)
        try:
            loss.backward()
        except Exception:
            return True
        return bool(rerun)

    def _what_goes_wrong(self, layout: Layout, reentrant: bool) -> str:
        model = self.build()
        rerun = watch_recompute(model, layout.blocks)
        recompute_blocks(model, layout, reentrant)
        seed_everything(0)
        try:
            model(self.inputs).backward()
        except Exception as error:
            return f"running a block twice raises {first_line(error)}"
        norms = {name: size.norm for name, size in gradient_sizes(model).items()}
        least = _SAME * 1e-2 * max((size.norm for size in self.sizes.values()), default=0)
        for name, size in self.sizes.items():
            if not math.isclose(norms.get(name, 0), size.norm, rel_tol=_SAME, abs_tol=least):
                return f"running a block twice changes the gradient of {name}"
        return "" if rerun else "no layer of a block is seen to run in the backward pass"
