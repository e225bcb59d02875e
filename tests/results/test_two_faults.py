"""Two faults in one run are summed up as two, and one fault is never split."""

import itertools

from truestep import RunSpec
from truestep.results.report.grouping import groups, settings_of
from truestep.results.storage.records import LiveCase

SPECS = [
    RunSpec(workload, precision, variants=(*reduce, *accumulate))
    for workload, precision, reduce, accumulate in itertools.product(
        ("gpt", "bert"),
        ("fp32", "bf16", "fp16"),
        ((), (("reduce", "not_contiguous"),)),
        ((), (("accumulate", "fp32"),)),
    )
]


def conditions(fails, cause=lambda spec: ""):
    cases = [
        LiveCase(
            id=f"loss_match::test_gradients[{config}-{spec.label}]",
            target="stack",
            config=config,
            outcome="failed" if fails(config, spec) else "passed",
            stage="gradient",
            cause=cause(spec),
            settings=tuple(settings_of([spec])),
        )
        for config in ("zero1", "zero2")
        for spec in SPECS
    ]
    return [(len(group.cases), group.condition()) for group in groups(cases)]


def test_each_of_two_faults_has_its_own_settings():
    def fails(config, spec):
        second = spec.precision == "fp16" and spec.variant("accumulate")
        return config == "zero1" and (spec.variant("reduce") or second)

    first, second = conditions(fails)
    assert first == (12, "only zero1 with reduce not_contiguous")
    assert second == (2, "only zero1 with accumulate fp32 and fp16")


def test_cases_without_a_cause_join_no_cause_even_with_its_settings():
    def cause(spec):
        is_plain = (spec.workload == "gpt") == (spec.precision == "bf16")
        return "not_reduced" if spec.variant("reduce") and is_plain else ""

    one = conditions(lambda config, spec: spec.variant("reduce"), cause)
    assert one == [(12, "only with reduce not_contiguous")] * 2
    two = conditions(
        lambda config, spec: spec.variant("reduce") or spec.precision == "fp16",
        lambda spec: "not_reduced" if spec.variant("reduce") else "",
    )
    assert two == [(24, "only with reduce not_contiguous"), (8, "only with fp16")]


def test_one_fault_in_two_configurations_stays_one():
    assert conditions(lambda config, spec: spec.precision == "bf16") == [(16, "only with bf16")]


def test_failures_that_follow_no_setting_are_not_given_one():
    scattered = {spec.label for spec in SPECS[::5]}
    ((count, condition),) = conditions(lambda config, spec: spec.label in scattered)
    assert (count, condition.startswith("no setting sets them apart")) == (10, True)


def test_a_failures_first_line_has_every_setting_that_is_on():
    spec = RunSpec("gpt", recompute=True, variants=(("reduce", "not_contiguous"),))
    assert spec.describe() == "gpt, fp32, sgd, 1 micro-batch, recompute, reduce not_contiguous"
