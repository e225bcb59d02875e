"""`truestep watch` on optimizers that cannot step in float64, or in a forked child."""

import functools
import os

import numpy as np
import pytest
import torch
import torch.distributed.fsdp
import unusual_loops
from forked_watch import outcome, watch

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
SETTINGS = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}


class Native(torch.optim.Optimizer):
    """Adam, or SGD with momentum, outside the dispatcher and in float32 alone."""

    def __init__(self, weights, flags):
        stated = {"lr": 0.1, "momentum": 0.9} if "momentum" in flags else SETTINGS
        super().__init__(weights, {} if "unstated" in flags else stated)
        self.flags = flags

    def step(self):
        group = self.param_groups[0]
        # DeepSpeed counts on a group's last tensor, and apex on the group.
        own = self.state[group["params"][-1]] if "last_counts" in self.flags else group
        count = own["step"] = own.get("step", 0) + ("stuck" not in self.flags or "step" not in own)
        for weight in group["params"]:
            if weight.dtype == torch.float64 and "any_type" not in self.flags:
                raise RuntimeError("the kernel has no float64")
            slots = "m" if "momentum" in self.flags else "vm"
            own = [self.state[weight].setdefault(slot, 0 * weight.data) for slot in slots]
            self.kernel(count, *(t.detach().numpy() for t in (weight, weight.grad, *own)))

    def kernel(self, count, p, g, v, m=None):
        flags, fast = self.flags, 1.02 if "fast" in self.flags else 1
        if m is None:
            v[...] = 0.9 * v + g
            p -= 0.1 * fast * v
            return
        rate, b1, b2 = np.float32([0.01 * fast, 0.9, 0.999])
        g = g + 0.1 * p if "coupled" in flags else g
        m[...], v[...] = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        count += "late" in flags
        move = m / (1 - b1**count) / (np.sqrt(v / (1 - b2**count)) + np.float32(1e-8))
        p -= rate * (move if "coupled" in flags else move + 0.1 * p)


def watched(folder, build, ranks=1):
    def way(model):
        if ranks > 1:
            torch.distributed.fsdp.fully_shard(model)
        return unusual_loops.usual(model, optimizer=build(model.parameters()))

    return watch(folder, functools.partial(unusual_loops.run, way), ranks)


@pytest.mark.parametrize(
    ("name", "flags", "right"),
    [
        ("FusedAdam", "", ""),
        ("FusedAdam", "coupled last_counts", ""),
        ("FusedSGD", "momentum", ""),
        ("Mine", "", ""),
        ("Mine", "unstated", ""),
        *(("FusedAdam", flags, "update:over_limit") for flags in ("fast", "late", "stuck")),
        ("FusedAdam", "any_type late", "update:over_limit"),
        ("FusedAdamW", "coupled", "update:over_limit"),
        ("FusedSGD", "momentum fast", "update:over_limit"),
        ("Mine", "fast", "-update"),  # it may mean another rule
        ("Mine", "unstated late", "~update"),
    ],
)
def test_a_native_kernel_is_held_to_a_known_rule(tmp_path, name, flags, right):
    kind = type(name, (Native,), {})
    links = watched(tmp_path, lambda weights: kind(weights, flags.split()))
    assert outcome(links) == right
    assert right or "is held to torch's" in links["update"].verdict.notes[0]


@torch.library.custom_op("test_watch::descend", mutates_args=("weight",))
def descend(weight: torch.Tensor, gradient: torch.Tensor) -> None:
    """Like a kernel in C, it takes whatever memory it gets for float32."""
    own, slope = (t.detach().numpy().reshape(-1).view("float32") for t in (weight, gradient))
    own -= 0.01 * np.sign(slope)


def test_a_librarys_operator_is_not_given_float64(tmp_path):
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                descend(weight, weight.grad)

    links = watched(tmp_path, lambda weights: Descent(weights, {"lr": 0.01}))
    assert outcome(links) == ""
    assert "its own code, run on the CPU" in links["update"].verdict.notes[0]


class Signs(torch.optim.Optimizer):
    """It asks for its device's stream, which a forked child cannot do."""

    def __init__(self, weights, is_wrong):
        super().__init__(weights, {"lr": 0.01})
        self.process, self.is_wrong = os.getpid(), is_wrong

    @torch.no_grad()
    def step(self):
        if os.getpid() != self.process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        for weight in self.param_groups[0]["params"]:
            own = self.state[weight].setdefault("sum", torch.zeros_like(weight))
            is_wrong = self.is_wrong and weight.requires_grad  # which no copy does
            weight.sub_(own.add_(weight.grad).sign(), alpha=0.011 if is_wrong else 0.01)


@pytest.mark.parametrize(
    ("is_wrong", "ranks", "right"), [(False, 1, ""), (False, 2, ""), (True, 1, "update:over_limit")]
)
def test_a_step_that_refuses_a_fork_is_tried_in_the_process(tmp_path, is_wrong, ranks, right):
    assert outcome(watched(tmp_path, lambda weights: Signs(weights, is_wrong), ranks)) == right
