"""The account as a function of plain records: exit 0 implies the rule, and it cries no wolf."""

import dataclasses
import random

import nights
import pytest

from truestep.results.report import html, junit, summary
from truestep.results.report.digest import Digest, NightStatus
from truestep.results.report.gaps import Asked, JudgedPlace, Setting, balance, merged
from truestep.results.storage.records import Gap, LiveCase, RunRecord

CHECKS = ("gradients", "updates", "resume")
ENDINGS = ("passed", "known", "known_raise", "unsupported", "failed", "error")
VERDICTS = ("passed", "known", "failed")


def case(check="gradients", ending="passed", target="t", config="a", workload="m", **more):
    return LiveCase(
        id=f"{check}[{target}:{config}-{workload}]",
        target=target,
        config=config,
        workload=workload,
        outcome=ending.removesuffix("_raise"),
        reason="" if ending == "passed" else f"it is {ending}",
        has_verdict=ending in VERDICTS,
        central={} if check == "resume" else {check: ending in VERDICTS},
        **more,
    )


def some(rng, items, share):
    return [item for item in items if rng.random() < share]


def random_run(rng, endings=None):
    """What was asked, and the cases that a random selection kept, with random endings."""
    places, scopes = [], []
    for target in ("t", "u")[: rng.randint(1, 2)]:
        named = some(rng, "ab", 0.3)
        is_whole = not named or rng.random() < 0.2
        configs = "ab" if is_whole else named
        places += [JudgedPlace(target)] * is_whole + [
            JudgedPlace(target, c, c in named) for c in configs
        ]
        scopes += [(target, config, rng.random() < 0.8) for config in configs]
    workloads = some(rng, "mn", 0.5)
    kept = 1 if endings else rng.choice([1, 1, 0.9, 0.5, 0.1])
    weights = [rng.choice([1, 8]), 1, rng.random(), 4 * rng.random(), 0.01, 0.01]
    cases = [
        case(
            check,
            rng.choice(endings) if endings else rng.choices(ENDINGS, weights)[0],
            *(target, config, workload),
            shows_gradients=shows,
            used=("corpus",) * (check == "resume"),
        )
        for target, config, shows in scopes
        for workload in workloads or "mn"
        for check in CHECKS
    ]
    settings = [Setting("t", "corpus", "unused"), Setting("t", "muon", "no", is_declared=True)]
    asked = Asked(
        places,
        {name: f"models.py:{name}" for name in workloads},
        some(rng, settings[:1] if endings else settings, 0.2),
        cases=[one.id for one in some(rng, cases, 0.02)],
        is_narrowed=kept < 1,
    )
    return asked, some(rng, cases, kept)


def is_judged(cases, is_narrowed):
    """The rule in other words than the product's."""
    done = [one for one in cases if one.has_verdict]
    if any(one.id.startswith("gradients") for one in done):
        return True
    if any(one.id.startswith("updates") and not one.shows_gradients for one in done):
        return True
    selected = {one.id.partition("[")[0] for one in cases}
    if "gradients" in selected or not is_narrowed:
        return False
    return any(one.id.startswith("updates" if "updates" in selected else "") for one in done)


def test_green_implies_the_rule():
    rng, green = random.Random(0), 0
    for _ in range(4000):
        asked, cases = random_run(rng)
        if not balance(asked, cases).is_green:
            continue
        green += 1
        assert not {one.outcome for one in cases} & {"failed", "error"}
        for place in (place for place in asked.places if place.is_named):
            own = [one for one in cases if f"[{place.name}" in one.id]
            assert is_judged(own, asked.is_narrowed), (asked, cases)
            for workload in asked.workloads:
                assert any(one.workload == workload and one.has_verdict for one in cases)
                if selected := [one for one in own if one.workload == workload]:
                    assert is_judged(selected, asked.is_narrowed), (asked, cases)
        for setting in asked.settings:
            assert any(o.target == "t" and o.has_verdict and setting.key in o.used for o in cases)
        assert set(asked.cases) <= {one.id for one in cases if one.has_verdict}
    assert 800 < green < 3200


def test_accepting_the_printed_names_is_enough_and_each_is_needed():
    rng = random.Random(1)
    for _ in range(500):
        asked, cases = random_run(rng)
        names = [gap.name for gap in balance(asked, cases).gaps if gap.blocks]
        has_failed = any(one.outcome in ("failed", "error") for one in cases)
        accepting = balance(dataclasses.replace(asked, accepted=names), cases)
        assert (accepting.is_green, accepting.idle_acceptances) == (not has_failed, [])
        if names:
            assert not balance(dataclasses.replace(asked, accepted=names[1:]), cases).is_green


@pytest.mark.parametrize("check", CHECKS)
def test_verdicts_for_all_that_was_selected_are_green(check):
    rng = random.Random(2)
    for _ in range(200):
        asked, cases = random_run(rng, ["passed", "known"])
        assert balance(asked, cases).gaps == []
        narrowed = dataclasses.replace(asked, is_narrowed=True, cases=(), settings=())
        assert balance(narrowed, [one for one in cases if one.id.startswith(check)]).gaps == []


def blocking(asked, cases):
    return [gap.name for gap in balance(asked, cases).gaps if gap.blocks]


def test_what_truestep_chose_is_listed_and_stays_green():
    cases = [
        case(),
        case(ending="unsupported", workload="n"),
        case(ending="unsupported", config="b"),
    ]
    found = balance(
        Asked([JudgedPlace("t"), JudgedPlace("t", "a", False), JudgedPlace("t", "b", False)]), cases
    )
    assert (found.is_green, [gap.name for gap in found.gaps]) == (True, ["t/n", "t:b"])


def test_a_workload_is_accepted_by_its_own_name_or_the_users_words():
    asked = Asked([JudgedPlace("t")], {"m": "f.py:m", "n": "f.py:N"})
    cases = [case(), case(ending="unsupported", workload="n"), case("updates", workload="n")]
    assert blocking(asked, cases) == ["t/n"]
    for name, expected in (("n", []), ("f.py:N", []), ("T/n", []), ("t", ["t/n"])):
        assert blocking(dataclasses.replace(asked, accepted=[name]), cases) == expected


def test_a_rerun_needs_no_other_workload_and_last_failed_no_target_that_was_judged():
    asked = Asked([JudgedPlace("t"), JudgedPlace("u")], {"m": "m", "n": "n"}, is_narrowed=True)
    assert blocking(asked, [case()]) == ["t/n", "u"]
    assert blocking(dataclasses.replace(asked, is_picked=True), [case()]) == ["u"]
    again = dataclasses.replace(asked, judged_before=frozenset({"u", "t/n"}))
    assert blocking(again, [case()]) == []
    assert blocking(again, [case(), case(ending="unsupported", target="u")]) == ["u"]


def test_a_night_keeps_the_gaps_that_neither_pass_closed():
    def one_pass(judged, **gaps):
        listed = [Gap(name, cause=cause) for name, cause in gaps.items()]
        return RunRecord(judged=tuple(judged), gaps=listed, targets=[], cases=[])

    conformance = one_pass("ab", c="central", d="unused", e="unused")
    benchmarks = one_pass("cd", a="no_verdict", b="central", f="no_verdict")
    assert [gap.name for gap in merged(conformance, benchmarks)] == ["c", "e", "f"]


@pytest.mark.parametrize("accepted", [False, True])
def test_every_report_shows_a_gap_and_takes_its_status_from_it(accepted):
    gap = {"name": "npu/mine", "target": "npu", "reason": "no way to tell", "accepted": accepted}
    digest = Digest.of_run(nights.record(nights.run(nights.case(), gaps=[gap])))
    assert digest.status == (NightStatus.WELL if accepted else NightStatus.BROKEN)
    assert ("judged" in digest.headline) != accepted
    for render in (html.render, summary.markdown, summary.text):
        assert "no way to tell" in render(digest)
    assert ('errors="0"' in junit.render(digest).splitlines()[1]) == accepted
