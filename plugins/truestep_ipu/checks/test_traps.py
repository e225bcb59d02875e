"""Uses of PopTorch that go wrong in silence. The trainer avoids them; a user's script may not."""

from __future__ import annotations

import math

import pytest

from truestep import Finding, RunSpec, Verdict
from truestep.testing import Device, Scope, cases

# Each compares values that are a few float32 operations apart.
LIMIT = 4 * 2.0**-23
# The stage and the tensor of each trap, and the id and words of its cause.
TRAPS = {
    "strided_weight": (
        *("forward", "loss", "strides_ignored"),
        "head.weight is read in the order of its memory, whatever its strides",
    ),
    "integer_buffer": (
        *("buffer", "num_batches_tracked", "buffers_never_updated"),
        "an integer buffer is compiled in as a constant",
    ),
    "unscaling_in_fp16": (
        *("optimizer", "exp_avg", "unscaled_in_fp16"),
        "the gradient is unscaled while it is still in fp16",
    ),
    "changed_constant": (
        *("forward", "output", "stale_executable"),
        "the cache gave the executable that has the old constant",
    ),
}


def is_its_turn(scope: Scope) -> bool:
    """One configuration shows the traps: the one that builds the awkward model."""
    first = (scope.takers("build_awkward") or scope.siblings())[0]
    return first.config.name == scope.config.name


def awkward(scope: Scope) -> list[RunSpec]:
    """As the other suites have it, so that it costs no build."""
    spec = RunSpec("awkward", optimizer="momentum", groups=True, accumulation=3, serialization=2)
    return [scope.shape(spec)] if is_its_turn(scope) else []


def at_the_full_level(scope: Scope) -> list[RunSpec]:
    """Each of these has a graph of its own."""
    return [scope.shape(RunSpec("probe"))] if is_its_turn(scope) and scope.level == "full" else []


@cases(awkward, labels=False)
def test_a_weight_that_is_not_contiguous(device: Device, spec: RunSpec) -> None:
    judge(device, spec, "strided_weight")


@pytest.mark.parametrize("trap", list(TRAPS)[1:])
@cases(at_the_full_level, labels=False)
def test_trap(device: Device, spec: RunSpec, trap: str) -> None:
    judge(device, spec, trap)


def judge(device: Device, spec: RunSpec, trap: str) -> None:
    """The cause is named only if the result is the very one that it predicts."""
    __tracebackhide__ = True
    ((found, right, predicted),) = device.call(spec, f"truestep_ipu.traps:{trap}")
    stage, tensor, cause, hint = TRAPS[trap]
    if not math.isclose(found, predicted, rel_tol=LIMIT):
        cause = hint = ""
    error = abs(found / right - 1)
    finding = Finding(stage, 1, tensor, error, LIMIT, cause=cause, hint=hint)
    device.report("", spec, Verdict([] if error <= LIMIT else [finding], judged=1))
