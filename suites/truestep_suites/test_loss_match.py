"""The target trains the same model as a CPU."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from truestep import RunSpec, SetupError
from truestep.testing import (
    Device,
    Scope,
    assert_buffers_match,
    assert_dropout_works,
    assert_evaluations_match,
    assert_gradients_match,
    assert_loss_curve_matches,
    assert_losses_close,
    assert_replicas_agree,
    assert_same,
    assert_updates_match,
    cases,
)
from truestep_suites.matrix import (
    changed,
    left_alone,
    runnable,
    sample,
    some_specs,
    training_specs,
)
from truestep_suites.themes import (
    ACCUMULATION,
    BITING_CLIP,
    COSINE,
    STEPS,
    in_turn,
    steps_for,
    themed,
)


def with_visible_gradients(scope: Scope) -> Iterator[RunSpec]:
    """Where the target cannot show its gradients, a plain SGD step reveals them."""
    for spec in training_specs(scope):
        yield spec if scope.config.has("gradients") else changed(scope, spec.revealing_gradients())


@cases(with_visible_gradients)
def test_gradients(device: Device, spec: RunSpec) -> None:
    survives_its_step = spec.rate < 1
    assert_gradients_match(device.train(spec, steps=steps_for(spec) if survives_its_step else 1))


def with_known_gradients(scope: Scope) -> Iterator[RunSpec]:
    """Adam cannot be judged from a real model's weights alone, but on the probe it can."""
    for spec in training_specs(scope):
        if scope.config.has("gradients"):
            yield spec
            continue
        lr = None if spec.precision == "fp32" else 0.1
        bare = {"recompute": False, "serialization": 1, "weighting": "equal"}
        yield changed(scope, spec, **bare, workload="probe", lr=lr)


@cases(with_known_gradients)
def test_updates(device: Device, spec: RunSpec) -> None:
    assert_updates_match(
        device.train(spec, steps=steps_for(spec)), clipping_bites=spec.clip == BITING_CLIP
    )


def lasting(scope: Scope) -> Iterator[RunSpec]:
    for spec in themed(scope, *in_turn(scope, 1, "awkward")):
        if not scope.config.has("gradients"):
            spec = changed(scope, spec.revealing_gradients())
        elif scope.can_run(scheduled := scope.shape(spec.replace(**COSINE))):
            spec = scheduled
        if spec.rate < 1 and not scope.chosen_workloads:
            yield spec


@cases(lasting)
def test_later_steps(device: Device, spec: RunSpec) -> None:
    """Past the schedule's end, and past whatever a stack does only at every 10th or 16th step."""
    trace = device.train(spec, steps=22)
    assert_gradients_match(trace[STEPS:])
    if device.config.has("gradients"):
        assert_updates_match(trace[STEPS:])


def dropping(scope: Scope) -> list[RunSpec]:
    """The probe shows the masks themselves. Where it would cost a build, the loss must do."""
    if scope.chosen_workloads:  # their dropout layers may be unused
        return []
    probe = RunSpec("dropout_probe", dropout=0.2)
    probes = runnable(scope, (scope.shape(probe.replace(**more)) for more in (ACCUMULATION, {})))
    if scope.level == "quick" and (scope.compiles or not in_turn(scope, 1, "dropout")):
        probes = []
    others = themed(scope, *in_turn(scope, -1, "dropout"))
    plain = [spec for spec in probes if spec.clip is None]
    return [spec for spec in plain[:1] or others if spec.precision == "fp32"]


@cases(dropping)
def test_dropout(device: Device, spec: RunSpec) -> None:
    assert_dropout_works(device.train(spec, steps=steps_for(spec)))


def with_buffers(scope: Scope) -> Iterator[RunSpec]:
    """Without recompute too, where a known failure would cover for any other fault."""
    for spec in training_specs(scope):
        if scope.has_trait(spec, "buffers"):
            yield spec
    for spec in themed(scope, "awkward"):
        if scope.has_trait(spec, "buffers"):
            yield changed(scope, spec, recompute=False)


@cases(with_buffers)
def test_buffers(device: Device, spec: RunSpec) -> None:
    assert_buffers_match(device.train(spec, steps=steps_for(spec)))


@cases(
    lambda scope: [
        s for s in some_specs(scope, *in_turn(scope, 1, "everything")) if s.precision == "fp32"
    ]
)
def test_loss_curve(device: Device, spec: RunSpec) -> None:
    assert_loss_curve_matches(device.train(spec, steps=10, observe=False))


@cases(lambda scope: runnable(scope, training_specs(scope)) if scope.config.distributed else [])
def test_replicas_agree(device: Device, spec: RunSpec) -> None:
    trace = device.train(spec, steps=steps_for(spec))
    if trace.ranks == 1:
        pytest.skip("there is one rank only")
    assert_replicas_agree(trace)


def unobserved(scope: Scope) -> Iterator[tuple[RunSpec, RunSpec]]:
    for spec in themed(scope, *in_turn(scope, 2, "everything", "awkward")):
        yield spec, spec
    for spec in some_specs(scope, "plain"):
        yield spec, left_alone(scope, spec)


@cases(unobserved)
def test_unobserved_run_ends_the_same(device: Device, spec: RunSpec, other_spec: RunSpec) -> None:
    """Reading tensors after each step can hide a race, or a weight that never left the host."""
    steps = steps_for(spec) * other_spec.device_iterations
    unwatched = device.train(other_spec, steps=steps, observe=False)
    assert_same(
        unwatched, device.train(spec, steps=steps), "an unobserved run with an observed one"
    )


def splits(scope: Scope) -> Iterator[tuple[RunSpec, RunSpec]]:
    for spec in some_specs(scope, *in_turn(scope, 2, "plain")):
        even = spec.weighting == "tokens" or not scope.has_trait(spec, "padding")
        if scope.has_trait(spec, "splits") and even and spec.precision == "fp32":
            rows = spec.micro_batch * spec.accumulation
            counts = [n for n in range(1, rows + 1) if rows % n == 0 and n != spec.accumulation]
            others = [spec.split(spec.global_batch, count) for count in counts]
            yield from ((spec, other) for other in (runnable(scope, others) or others)[:1])


@cases(splits, needs=["accumulation"])
def test_any_split_gives_the_same_update(
    device: Device, spec: RunSpec, other_spec: RunSpec
) -> None:
    """Scenario C1."""
    with pytest.raises(SetupError, match=f"batch of {spec.global_batch} does not divide"):
        spec.split(spec.global_batch, spec.global_batch + 1)
    one, other = (device.train(s, steps=steps_for(spec)) for s in (spec, other_spec))
    if device.config.has("gradients") or (spec.optimizer, spec.clip) == ("sgd", None):
        assert_gradients_match(one[:1], whole_batch=True)
    assert_same(other, one, "two splits of one batch")


def evaluated(scope: Scope) -> list[RunSpec]:
    if scope.level == "full":
        return themed(scope, "awkward", "dropout") + sample(
            scope, themed(scope, "everything", "fp16", "bf16"), 1
        )
    return themed(
        scope,
        *in_turn(scope, 3, "awkward"),
        *(() if scope.compiles else in_turn(scope, -1, "dropout")),
    )


@cases(evaluated, needs=["evaluation"])
def test_evaluation(device: Device, spec: RunSpec) -> None:
    """Scenario C4. With dropout, a run left in evaluation mode or a spent random number shows."""
    interleaved = device.train(spec, steps=STEPS, evaluate=[2, 4])
    assert_evaluations_match(interleaved)
    assert_same(interleaved, device.train(spec, steps=STEPS), "a run with evaluation and without")


def bert_on_text(scope: Scope) -> list[RunSpec]:
    base = RunSpec("bert_text", optimizer="adamw", micro_batch=1, accumulation=10)
    base = base.replace(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)
    settings = [(True, 2), (True, 1), (False, 2), (False, 1)]

    def variants(where: Scope) -> list[RunSpec]:
        shaped = where.shape(base, pinned=False)
        return [shaped.replace(recompute=on, serialization=factor) for on, factor in settings]

    if scope.level == "full":
        return (
            sample(scope, runnable(scope, variants(scope)), 1)
            if scope.shares_checks
            else variants(scope)
        )
    # Its vocabulary makes it slow, so the quick level runs it once, where most of it applies.
    best = max(scope.siblings(), key=lambda sibling: len(runnable(sibling, variants(sibling))))
    return (runnable(scope, variants(scope)) or [base])[:1] if best.name == scope.name else []


@cases(bert_on_text)
def test_bert_pretraining_losses(device: Device, spec: RunSpec) -> None:
    """Scenario A3, with its vendor's tolerance."""
    assert_losses_close(device.train(spec, steps=10, observe=False), atol=1e-6, rtol=1e-5)
