"""What the release stored opens whole."""

import dataclasses
import html
import json
import re
import shutil
import zipfile
from xml.etree import ElementTree

import pytest
from driving import ROOT, command, run_suites

from truestep import Trace

WRITTEN = ROOT / "tests/released/written"
SPEED, DROPPED = (f"stored::test_{name}[sample:default]" for name in ("speed", "dropped"))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(WRITTEN, tmp_path / "written")


def truestep(folder, *words, status=0):
    outcome = command(folder, "truestep", *words)
    assert outcome.status == status, outcome.output
    assert "warning" not in outcome.output
    return outcome.output


def report(folder, source):
    """The terminal's text, the page, the Markdown, and JUnit's cases."""
    text = truestep(
        folder, "report", source, "--html=r.html", "--markdown=r.md", "--junitxml=r.xml"
    )
    page, markdown = ((folder / name).read_text("utf-8") for name in ("r.html", "r.md"))
    junit = list(ElementTree.parse(folder / "r.xml").iter("testcase"))
    return text, html.unescape(page), markdown.replace("\\", ""), junit


def assert_shows_every_case(run, text, page, markdown, junit):
    failed = [case for case in run["cases"] if case["outcome"] == "failed"]
    assert len(failed) >= 2
    assert len([case for case in junit if case.find("failure") is not None]) == len(failed)
    assert len(junit) >= len(run["cases"])
    for case in run["cases"]:
        assert case.get("reason", "") in page
        if case["outcome"] in ("failed", "error"):
            assert case["rerun"] in page
    for case in failed:
        cause = case["findings"][0]["hint"] or re.search("likely cause: (.*)", case["reason"])[1]
        for form in (text, page, markdown):
            assert case["id"] in form
            assert cause.lower() in form.lower()
        for finding in case["findings"]:
            assert f"<code>{finding['tensor']}</code>" in page
        charts = re.findall(rf'data-chart="(\w+)" data-key="{re.escape(case["id"])}"', page)
        assert set(charts) >= {kind for kind in ("layers", "curves") if case.get(kind)}
    assert "test_speed" in page
    assert "sample_sdk 2.0" in page


def test_the_results_hold_every_kind_of_record():
    cases = json.loads((WRITTEN / "results.json").read_text())["cases"]
    outcomes = {"passed", "failed", "known", "unsupported", "error"}
    assert {case["outcome"] for case in cases} == outcomes
    for key in ("findings", "layers", "curves", "throughput", "damage", "bundle"):
        assert any(case.get(key) for case in cases), key


def test_a_report_of_the_results_loses_nothing(stored):
    run = json.loads((stored / "results.json").read_text())
    assert_shows_every_case(run, *report(stored, "results.json"))


def test_a_report_of_the_history_loses_nothing(stored):
    nights = sorted((stored / "history/nights").iterdir())
    text, page, markdown, junit = report(stored, "history")
    assert_shows_every_case(json.loads(nights[-1].read_text()), text, page, markdown, junit)
    assert "sample_sdk 1.0 → 2.0" in text
    assert "commit abc123" in page
    assert "agreed with the vendor" in page
    assert DROPPED not in text


@pytest.mark.parametrize(("nights", "case"), [(4, SPEED), (5, DROPPED)])
def test_an_acceptance_still_holds(stored, nights, case):
    for night in sorted((stored / "history/nights").iterdir())[nights:]:
        night.unlink()
    assert "nothing to accept" in truestep(stored, "accept", "--history=history")
    shutil.rmtree(stored / "history/accepted")
    assert f"accepted {case}" in truestep(stored, "accept", "--history=history")


def test_compare_tells_what_the_upgrade_broke_and_dropped(stored):
    said = truestep(stored, "compare", "results-before.json", "results.json", status=1)
    assert "sample_sdk 1.0 -> 2.0" in said
    for name in ("gradients", "resume", "error", "known", "known_raises"):
        assert f"stored::test_{name}[sample:default]" in said
    assert "1 dropped" in said
    assert DROPPED in said
    assert "likely cause: it is ×3, the number of micro-batches" in said


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gradients", "micro-batches"),
        ("resume", "optimizer's state"),
        pytest.param("convergence", "resume after step 10", marks=pytest.mark.slow),
    ],
)
def test_a_bundle_gives_its_failure_again(stored, name, cause):
    with zipfile.ZipFile(stored / f"bundles/{name}.zip") as bundle:
        case = json.loads(bundle.read("bundle.json"))
    said = truestep(stored, "judge", f"bundles/{name}.zip", status=1)
    # The recorded reason is printed only where the check was not made again.
    assert "it said:" not in said
    anew = said.partition("judged again:")[2]
    assert case["id"] in said
    assert case["reason"].partition(" on sample")[0] in anew
    assert case["findings"][0]["tensor"] in anew
    assert re.search(f"likely cause: .*{cause}", anew)


def test_kept_traces_open_whole():
    folders = sorted((WRITTEN / "kept").iterdir())
    assert len(folders) >= 2
    for folder in folders:
        trace, data = Trace.read(folder), json.loads((folder / "trace.json").read_text())
        spec = json.loads(json.dumps(dataclasses.asdict(trace.spec)))
        assert spec.items() >= data["spec"].items()
        assert trace.losses == [step["loss"] for step in data["steps"]]
        assert {name: getattr(trace.numerics, name) for name in data["numerics"]} == data[
            "numerics"
        ]
        assert trace.checkpoint.path.exists()
        assert all(step.after.file().exists() for step in trace.steps)


@pytest.mark.slow
def test_training_resumes_from_the_kept_checkpoints(stored):
    words = ["--target=cpu:eager", "--target=ipu:single", "--truestep-resume-from=kept"]
    chosen = "resume_from_another_release and (probe or ipu and awkward)"
    outcome = run_suites(stored, *words, "-k", chosen)
    assert list(outcome.verdicts.values()) == ["passed"] * 2, outcome.output
