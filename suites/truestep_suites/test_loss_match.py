"""The target trains the same model as a CPU."""

from __future__ import annotations

import pytest

from truestep import RunSpec
from truestep.testing import (
    Device,
    assert_buffers_match,
    assert_dropout_works,
    assert_evaluations_match,
    assert_gradients_match,
    assert_loss_curve_matches,
    assert_losses_close,
    assert_nothing_leaks,
    assert_replicas_agree,
    assert_same,
    assert_updates_match,
)
from truestep_suites.table import from_table
from truestep_suites.themes import (
    BITING_CLIP,
    STEPS,
    steps_for,
)

pytestmark = pytest.mark.truestep_rehearsed


@from_table
def test_gradients(device: Device, spec: RunSpec) -> None:
    survives_its_step = spec.rate < 1
    trace = device.train(spec, steps=steps_for(spec) if survives_its_step else 1)
    assert_gradients_match(trace)
    if (spec.precision, spec.optimizer) == (device.config.fixed.get("precision", "fp32"), "sgd"):
        _judge_other_shapes(device, spec, trace.workload.shapes, len(trace.steps))


def _judge_other_shapes(device: Device, spec: RunSpec, shapes: int, steps: int) -> None:
    """The shapes of ragged batches that `steps` steps of `spec` do not come to."""
    done = 1 if spec.one_shape else steps
    if shapes <= done:
        return
    if spec.rate < 1 and (not spec.one_shape or device.config.has("several_shapes")):
        # At a rate that takes the weights no further in all.
        slower = spec.replace(one_shape=False, lr=spec.rate * min(1, steps / shapes))
        assert_gradients_match(device.train(slower, steps=shapes)[done:])
        return
    for shape in range(done, shapes):
        assert_gradients_match(device.train(spec.replace(one_shape=True, shape=shape), steps=1))
    device.notes.append(
        f"on {device.name} each of the {shapes} shapes of {spec.workload} was judged in a run of "
        "its own, so a change of shape within a run was not"
    )


@from_table
def test_updates(device: Device, spec: RunSpec) -> None:
    assert_updates_match(
        device.train(spec, steps=steps_for(spec)), clipping_bites=spec.clip == BITING_CLIP
    )


@from_table
def test_later_steps(device: Device, spec: RunSpec) -> None:
    """Past the schedule's end, and past whatever a stack does only at every 10th or 16th step."""
    trace = device.train(spec, steps=22)
    assert_gradients_match(trace[STEPS:])
    if device.config.has("gradients"):
        assert_updates_match(trace[STEPS:])


@from_table
def test_dropout(device: Device, spec: RunSpec) -> None:
    assert_dropout_works(device.train(spec, steps=steps_for(spec)))


@from_table
def test_backward_under_dropout(device: Device, spec: RunSpec) -> None:
    """With the masks that the target really drew, from a tape of its step."""
    assert_gradients_match(device.train(spec, steps=2 if spec.rate < 1 else 1))


@from_table
def test_buffers(device: Device, spec: RunSpec) -> None:
    assert_buffers_match(device.train(spec, steps=steps_for(spec)))


@from_table
def test_loss_curve(device: Device, spec: RunSpec) -> None:
    assert_loss_curve_matches(device.train(spec, steps=10, observe=False))


@from_table
def test_replicas_agree(device: Device, spec: RunSpec) -> None:
    trace = device.train(spec, steps=steps_for(spec))
    if trace.ranks == 1:
        pytest.skip("there is one rank only")
    assert_replicas_agree(trace)


@from_table
def test_unobserved_run_ends_the_same(device: Device, spec: RunSpec, other_spec: RunSpec) -> None:
    """Reading tensors after each step can hide a race, or a weight that never left the host."""
    steps = steps_for(spec) * other_spec.device_iterations
    unwatched = device.train(other_spec, steps=steps, observe=False)
    assert_same(
        unwatched, device.train(spec, steps=steps), "an unobserved run with an observed one"
    )


@from_table
def test_any_split_gives_the_same_update(
    device: Device, spec: RunSpec, other_spec: RunSpec
) -> None:
    """Scenario C1."""
    one, other = (device.train(s, steps=steps_for(spec)) for s in (spec, other_spec))
    if device.config.has("gradients") or (spec.optimizer, spec.clip) == ("sgd", None):
        assert_gradients_match(one[:1], whole_batch=True)
    assert_same(other, one, "two splits of one batch")


@from_table
def test_evaluation(device: Device, spec: RunSpec) -> None:
    """Scenario C4. With dropout, a run left in evaluation mode or a spent random number shows."""
    interleaved = device.train(spec, steps=STEPS, evaluate=[2, 4])
    assert_evaluations_match(interleaved)
    assert_same(interleaved, device.train(spec, steps=STEPS), "a run with evaluation and without")


@from_table
def test_objective(device: Device, spec: RunSpec) -> None:
    """No prediction moves with its own target, another document, padding or another row."""
    if not assert_nothing_leaks(device, spec):
        pytest.skip("the model is not seen to look up tokens")


@from_table
def test_bert_pretraining_losses(device: Device, spec: RunSpec) -> None:
    """Scenario A3, with its vendor's tolerance."""
    assert_losses_close(device.train(spec, steps=10, observe=False), atol=1e-6, rtol=1e-5)
