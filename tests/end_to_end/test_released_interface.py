"""The releases' names, signatures, flags and case ids are all still there."""

import dataclasses
import json
import runpy
import subprocess
import sys

import pytest
from driving import ROOT, command, environment

import truestep
from truestep import testing

RELEASED = ROOT / "tests/released"
PINNED = json.loads((RELEASED / "written/surface.json").read_text())
LATEST = json.loads((RELEASED / "written-05fada5/surface.json").read_text())
QUICK = [line.split(" ", 1) for line in (RELEASED / "quick-cases.txt").read_text().splitlines()]
SURFACE = runpy.run_path(str(RELEASED / "surface.py"))
names, breaks = SURFACE["names"], SURFACE["breaks"]


def test_public_names_and_signatures_are_compatible():
    assert {"truestep.testing.Device.train", "hook truestep_targets"} <= LATEST["names"].keys()
    assert breaks(LATEST["names"], names()) == []
    assert breaks(PINNED["names"], names()) == []


def test_the_retired_names_are_gone():
    assert names().keys().isdisjoint(SURFACE["RETIRED"])


@pytest.mark.parametrize(
    ("planted", "said"),
    [
        (lambda trace, whole_batch=False, more=1: 0, None),
        (lambda trace, whole_batch=False, *rest, **more: 0, None),
        (lambda trace: 0, "lost the parameter whole_batch"),
        (lambda run, whole_batch=False: 0, "lost the parameter trace"),
        (lambda trace, more=1, whole_batch=False: 0, "moved the parameter whole_batch"),
        (lambda trace, *, whole_batch=False: 0, "moved the parameter whole_batch"),
        (lambda trace, /, whole_batch=False: 0, "no longer takes trace by name"),
        (lambda trace, whole_batch=True: 0, "changed the default of whole_batch"),
        (lambda trace, whole_batch: 0, "changed the default of whole_batch"),
        (lambda trace, whole_batch=False, *, more: 0, "newly requires more"),
        (None, "is no longer called as it was"),
    ],
)
def test_a_planted_change_of_a_signature(monkeypatch, planted, said):
    monkeypatch.setattr(testing, "assert_gradients_match", planted)
    found = [line for line in breaks(PINNED["names"], names()) if "assert_gradients_match" in line]
    assert any(said in line for line in found) if said else not found


def test_planted_breaks_of_classes_are_found(monkeypatch):
    swapped = dataclasses.make_dataclass("Progress", [("position", int, 0), ("step", int, 0)])
    monkeypatch.setattr(truestep, "Progress", swapped)
    monkeypatch.delattr(truestep.RunSpec, "rate")
    monkeypatch.setattr(truestep.Trainer, "__abstractmethods__", frozenset({"step"}))
    monkeypatch.setattr(testing, "__all__", [name for name in testing.__all__ if name != "cases"])
    assert {
        "truestep.Progress moved the parameter step",
        "truestep.RunSpec.rate is gone",
        "truestep.Trainer newly requires step",
        "truestep.testing.cases is gone",
    } <= set(breaks(PINNED["names"], names()))


@pytest.mark.parametrize(
    ("new", "is_break"),
    [("(A(x=1, y=2),)", False), ("(A(x=2, y=2),)", True), ("(A(x=1), A(x=1))", True), ("()", True)],
)
def test_a_record_in_a_default_may_only_gain_fields(new, is_break):
    was, now = ({"f": {"parameters": [["p", "KEYWORD_ONLY", d]]}} for d in ("(A(x=1),)", new))
    assert bool(breaks(was, now)) == is_break


def test_flags_ini_keys_and_fixtures_are_still_accepted(tmp_path):
    words = [sys.executable, RELEASED / "surface.py", "flags"]
    today = json.loads(subprocess.check_output(words, cwd=tmp_path, env=environment()))["flags"]
    assert {"fixture device", "pytest --target", "ini target"} <= PINNED["flags"].keys()
    assert {"fixture truestep_watch", "truestep watch --resume"} <= LATEST["flags"].keys()
    assert breaks(LATEST["flags"], today) == []
    assert breaks(PINNED["flags"], today) == []


def test_every_released_quick_case_is_still_planned(tmp_path):
    targets = [f"--target={name}" for name in ("cpu", "ipu", "deepspeed", "cerebras")]
    plan = command(tmp_path, "truestep", "run", "--plan", *targets)
    assert plan.status == 0, plan.output
    planned = set(plan.output.split())
    assert [case for _, case in QUICK if case not in planned] == []


def same_verdicts(folder, verdicts, level="quick"):
    cases = [{"id": case, "outcome": verdict} for case, verdict in verdicts.items()]
    results = folder / "results.json"
    results.write_text(json.dumps({"level": level, "targets": [{"name": "ipu"}], "cases": cases}))
    words = [sys.executable, ROOT / "scripts/same-verdicts", results]
    return subprocess.run(words, capture_output=True, text=True)


def test_same_verdicts_lists_what_changed_or_went_and_allows_new_cases(tmp_path):
    verdicts = {case: verdict for verdict, case in QUICK if "[ipu:" in case and verdict != "-"}
    assert same_verdicts(tmp_path, {**verdicts, "new::test[ipu:single]": "passed"}).returncode == 0
    assert same_verdicts(tmp_path, verdicts, "full").returncode == 2
    changed, gone, *_ = (case for case in verdicts if verdicts[case] == "passed")
    verdicts[changed] = "unsupported"
    del verdicts[gone]
    done = same_verdicts(tmp_path, verdicts)
    assert done.returncode == 1
    assert done.stdout.splitlines()[:-1] == [
        f"{changed}: passed in the release, unsupported now",
        f"{gone}: passed in the release, absent now",
    ]
