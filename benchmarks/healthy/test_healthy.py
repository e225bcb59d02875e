"""Healthy runs on many seeds, judged as the loss-match suite judges them. See false_alarms.py."""

import os

from truestep import RunSpec
from truestep.testing import (
    Mismatch,
    assert_buffers_match,
    assert_dropout_works,
    assert_gradients_match,
    assert_updates_match,
    cases,
)

# Seeds in one piece of the benchmark, which are more where a step is cheap.
SEEDS = {
    **{"gpt": 2, "bert": 1, "gpt2": 2, "gpt_unit": 2, "awkward": 10, "branching": 6, "probe": 1},
    **{"resnet": 2, "kernel_decoder": 4, "kernel_experts": 4, "kernel_vision": 8},
}
SEEDS_WITH_DROPOUT = {"gpt": 3, "awkward": 6, "bert": 1, "dropout_probe": 10}
OPTIMIZERS = ("adamw", "momentum", "lamb", "sgd")
MOST_SEEDS, STEPS = int(os.environ.get("MOST_SEEDS", 1)), 8
ERRORS = [size * 10.0**power for power in (-4, -3, -2, -1) for size in (1, 2, 3, 5)]


def seeds_of(spec):
    count = (SEEDS_WITH_DROPOUT if spec.dropout else SEEDS)[spec.workload]
    if only := os.environ.get("ON_EVERY_SEED"):
        count = MOST_SEEDS if spec.workload == only and not spec.dropout else 1
    return range(spec.seed, spec.seed + min(count, MOST_SEEDS))


def kinds(scope):
    for precision in ("fp32", "bf16", "fp16"):
        spec = RunSpec(
            precision=precision, loss_scaling="static" if precision == "fp16" else "none"
        )
        yield spec
        for name in ("types", "rounding", "matmul"):
            values = scope.config.variants.get(name, ())[1:]
            yield from (spec.with_variant(name, value) for value in values)


def healthy(scope):
    is_other = scope.selection.name == "other_kernels"
    models = [(name, 0.0) for name in SEEDS if is_other or name != "resnet"]
    models += [(name, 0.1) for name in ("gpt", "awkward", "bert") if not scope.compiles]
    for number, (workload, dropout) in enumerate(models):
        for turn, kind in enumerate(kinds(scope), number):
            spec = kind.replace(workload=workload, micro_batch=3, accumulation=1 + turn % 2)
            spec = spec.replace(dropout=dropout)
            if workload == "resnet" and (
                kind.precision == "fp16" or kind.variant("types") == "tf32"
            ):
                continue
            if is_other and turn % 3 == 0:
                spec = spec.with_variant("threads", "2")
            optimizers = (spec.replace(optimizer=OPTIMIZERS[(turn + n) % 4]) for n in range(4))
            yield from [s for s in map(scope.shape, optimizers) if scope.can_run(s)][:1]


@cases(healthy)
def test_no_alarm(device, spec):
    for seed in seeds_of(spec):
        trace = device.train(spec.replace(seed=seed), steps=STEPS)
        device.judge("", "gradients", trace, with_twin=True)
        assert_updates_match(trace)
        if "buffers" in trace.workload.traits and not spec.dropout:
            assert_buffers_match(trace)


def dropping(scope):
    spec = scope.shape(RunSpec("dropout_probe", dropout=0.2, accumulation=3))
    return [spec] if scope.can_run(spec) else []


@cases(dropping)
def test_no_alarm_in_dropout(device, spec):
    for seed in seeds_of(spec):
        assert_dropout_works(device.train(spec.replace(seed=seed), steps=STEPS))


def planted(scope):
    own = scope.selection.name == "other_kernels"
    return [spec for spec in healthy(scope) if own and spec.workload == "gpt" and not spec.dropout]


@cases(planted)
def test_smallest_error(device, spec):
    """The least error in all gradients that is caught on each of five seeds."""

    def is_caught(error, seed):
        try:
            wrong = spec.replace(seed=seed).with_variant("error", f"{error:g}")
            assert_gradients_match(device.train(wrong, steps=3))
        except Mismatch:
            return True
        return False

    seeds = range(spec.seed, spec.seed + 5)
    smallest = next(e for e in ERRORS if all(is_caught(e, seed) for seed in seeds))
    device.notes.append(f"{spec.label}: a gradient that is {100 * smallest:g}% too large is caught")
