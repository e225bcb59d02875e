"""On version 2.0 of the stack, these leave a record of every kind."""

from truestep import RunSpec
from truestep.testing import (
    assert_converges,
    assert_damage_is_refused,
    assert_gradients_match,
    assert_same,
    cases,
)


def on(workload="probe", **settings):
    return cases(lambda scope: [scope.shape(RunSpec(workload, **settings))], labels=False)


@on()
def test_passes(device, spec):
    assert_gradients_match(device.train(spec, steps=2))


@on(accumulation=3)
def test_gradients(device, spec):
    assert_gradients_match(device.train(spec, steps=2))


@on(optimizer="momentum")
def test_resume(device, spec):
    saving = device.train(spec, steps=3, save=[1])
    resumed = device.train(spec.with_other_weights(), steps=2, resume=saving.checkpoint)
    assert_same(resumed, saving[1:], "the resumed run with an unbroken one")


@on(accumulation=3)
def test_known(device, spec):
    assert_gradients_match(device.train(spec, steps=2))


@on(micro_batch=13)
def test_known_raises(device, spec):
    assert_gradients_match(device.train(spec, steps=1))


@on(micro_batch=13)
def test_error(device, spec):
    assert_gradients_match(device.train(spec, steps=1))


@on(clip=1000.0)
def test_dropped(device, spec):
    assert_gradients_match(device.train(spec, steps=1))


@on()
def test_damage(device, spec):
    assert_damage_is_refused(device.train(spec, steps=3, save=[1]), thorough=False)


@on("line")
def test_speed(stopwatch, spec):
    stopwatch.time(spec, warmup=0, rounds=3)


@on("gpt_text", optimizer="adamw", lr=0.005, total_steps=30)
def test_convergence(device, spec):
    assert_converges(device, spec, evaluate_every=10, resume_after=10)
