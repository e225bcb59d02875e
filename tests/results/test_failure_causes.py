"""Failures with one cause are summed up with what sets them apart."""

import itertools

import pytest

from truestep import RunSpec
from truestep.results.report import grouping as causes
from truestep.results.storage.records import LiveCase, StoredFinding

GRID = [
    (config, RunSpec("gpt", precision, accumulation=accumulation))
    for config, precision, accumulation in itertools.product(
        ("zero1", "zero2", "zero3"), ("fp32", "bf16", "fp16"), (1, 3, 5)
    )
]


def records(fails, check="test_gradients", cause="×{}, the number of micro-batches", name=""):
    return [
        LiveCase(
            id=f"loss_match::{check}[npu:{config}-{spec.label}]",
            target="npu",
            config=config,
            outcome="failed" if fails(config, spec) else "passed",
            reason="a text\n  likely cause: one that nobody parses",
            stage="gradient",
            cause=name,
            hint=cause.format(spec.accumulation),
            settings=causes.settings_of([spec]),
        )
        for config, spec in GRID
    ]


@pytest.mark.parametrize(
    ("fails", "condition"),
    [
        (lambda c, s: c == "zero2" and s.accumulation > 1, "only zero2 with accumulation above 1"),
        (lambda c, s: c != "zero3" and s.precision != "fp32", "only zero1 or zero2 with 16 bits"),
        (lambda c, s: s.precision == "fp16", "only with fp16"),
        (lambda c, s: s.accumulation == 5, "only with accumulation above 1, though 9 such passed"),
        (lambda c, s: True, "no case of these checks passed"),
        (
            lambda c, s: s.accumulation == {"zero1": 1, "zero2": 3, "zero3": 5}[c],
            "no setting sets them apart from the 18 that passed",
        ),
    ],
)
def test_the_condition_is_the_least_that_parts_them(fails, condition):
    blind = records(lambda config, spec: False, check="test_updates")
    (group,) = causes.groups(records(fails) + blind)
    assert group.condition() == condition


def test_cases_that_two_conditions_part_are_two_groups():
    failing = (("zero1", "fp32"), ("zero2", "bf16"), ("zero3", "fp32"))
    groups = causes.groups(records(lambda config, spec: (config, spec.precision) in failing))
    conditions = [group.condition() for group in groups]
    assert conditions == ["only zero1 or zero3 with fp32", "only zero2 with bf16"]


def test_other_causes_stay_apart_and_the_first_of_each_is_shown():
    one = records(lambda config, spec: config == "zero1")
    other = records(lambda config, spec: config == "zero2", "test_updates", "eps is wrong")
    groups = causes.groups(one + other)
    assert [group.condition() for group in groups] == ["only zero1", "only zero2"]
    assert len(causes.repeats(groups)) == 16
    assert not causes.repeats(groups) & {group.cases[0].id for group in groups}


@pytest.mark.parametrize(
    ("one", "other", "titles"),
    [
        (("too large", "scale"), ("too small", "scale"), ["likely cause: too large"]),
        (("×3", "summed"), ("×3", "doubled"), ["likely cause: ×3"] * 2),
        (("", ""), ("", ""), ["gradients differ, cause unknown"]),
    ],
)
def test_the_id_makes_the_group_and_the_record_its_title(one, other, titles):
    first = records(lambda config, spec: config == "zero1", "test_one", *one)
    second = records(lambda config, spec: config == "zero2", "test_other", *other)
    groups = causes.groups(first + second)
    assert [next(group.lines()).partition("; ")[2] for group in groups] == titles


def failed(cause, hint, operator=""):
    excused = StoredFinding(stage="forward", tensor="loss", hint="known", operator="aten.known")
    own = StoredFinding(stage="gradient", tensor="w", hint=hint, operator=operator)
    return {"outcome": "failed", "cause": cause, "hint": hint, "findings": (excused, own)}


def erred(reason):
    return {"outcome": "error", "reason": f"the npu worker {reason}"}


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        (failed("wrong_kernel", "mm", "aten.mm"), failed("wrong_kernel", "exp", "aten.exp"), 2),
        (failed("wrong_kernel", "in a", "aten.mm"), failed("wrong_kernel", "in b", "aten.mm"), 1),
        (failed("own_backward", "Swish is wrong"), failed("own_backward", "Round is wrong"), 2),
        (failed("one_module", "all but blocks.0"), failed("one_module", "all but blocks.1"), 2),
        (erred("raised OSError: error 700"), erred("raised OSError: error 2"), 2),
        (erred("raised Failed: it raised:\nKeyError"), erred("raised Failed: it raised:\nOom"), 2),
        (erred("raised ValueError: size 32"), erred("raised ValueError: size 64"), 1),
    ],
)
def test_a_case_is_under_its_own_cause_alone(one, other, count):
    cases = [LiveCase(id=f"check[{n}]", **own) for n, own in enumerate([one, other] * 2)]
    assert len(causes.groups(cases)) == count


def test_a_group_says_when_its_title_is_not_every_cases():
    (group,) = causes.groups(records(lambda config, spec: spec.accumulation > 1, name="too_large"))
    assert "  9 of them with other figures, as in " in "\n".join(group.lines())
