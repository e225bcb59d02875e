"""What the releases stored opens whole."""

import dataclasses
import html
import json
import re
import runpy
import shutil
import zipfile
from xml.etree import ElementTree

import pytest
from driving import ROOT, command, environment, run_suites
from environments import interpreter
from testbed.cerebras_sdk import NO_SITE

from truestep import Trace
from truestep.protocol.tensorfile import TensorFile
from truestep.results.storage.known import read_known_failures, tomllib

RELEASED = ROOT / "tests/released"
WRITTEN = {"0398580": RELEASED / "written", "05fada5": RELEASED / "written-05fada5"}
FIRST, LATEST = WRITTEN
SPEED, DROPPED = (f"stored::test_{name}[sample:default]" for name in ("speed", "dropped"))


@pytest.fixture(params=WRITTEN)
def release(request):
    return request.param


def of(release):
    return pytest.mark.parametrize("release", [release])


@pytest.fixture
def stored(release, tmp_path):
    folder = shutil.copytree(WRITTEN[release], tmp_path / "written")
    if (folder / "kept.zip").exists():
        shutil.unpack_archive(folder / "kept.zip", folder / "kept")
    return folder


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


def test_the_results_hold_every_kind_of_record(release):
    cases = json.loads((WRITTEN[release] / "results.json").read_text())["cases"]
    outcomes = {"passed", "failed", "known", "unsupported", "error"}
    assert {case["outcome"] for case in cases} == outcomes
    for key in ("findings", "layers", "curves", "throughput", "damage", "bundle"):
        assert any(case.get(key) for case in cases), key


def test_a_report_of_the_results_loses_nothing(stored):
    run = json.loads((stored / "results.json").read_text())
    assert_shows_every_case(run, *report(stored, "results.json"))


@of(LATEST)
def test_a_report_of_a_watched_script_loses_nothing(stored):
    cases = json.loads((stored / "watch.json").read_text())["cases"]
    text, page, markdown, junit = report(stored, "watch.json")
    (failed,) = [case for case in cases if case["outcome"] == "failed"]
    assert len(junit) >= len(cases)
    assert len([case for case in junit if case.find("failure") is not None]) == 1
    for case in cases:
        assert case.get("reason", "") in page
    for form in (text, page, markdown):
        assert failed["id"] in form
        assert failed["findings"][0]["hint"].lower() in form.lower()


@pytest.mark.parametrize("name", ["deepspeed", "transformers"])
def test_a_known_failures_file_opens_whole(name):
    path = WRITTEN[LATEST] / f"known/{name}.toml"
    entries = tomllib.loads(path.read_text("utf-8"))["failure"]
    for entry, known in zip(entries, read_known_failures(path), strict=True):
        for key, read in [
            *[("target", known.targets), ("cases", known.cases), ("stage", known.stages)],
            *[("tensors", known.tensors), ("raises", known.raises)],
        ]:
            given = entry.get(key, read)
            assert list(read) == ([given] if isinstance(given, str) else list(given))
        assert (known.cause, known.script) == (entry.get("cause", ""), entry["script"])
        assert known.reason.split() == entry["reason"].split()
        assert known.versions == entry["versions"]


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
    ("release", "name", "cause"),
    [
        (FIRST, "gradients", "micro-batches"),
        (FIRST, "resume", "optimizer's state"),
        (LATEST, "gradients", "micro-batches"),
        pytest.param(LATEST, "resume", "optimizer's state", marks=pytest.mark.slow),
        pytest.param(FIRST, "convergence", "resume after step 10", marks=pytest.mark.slow),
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


def test_kept_traces_open_whole(stored):
    folders = sorted((stored / "kept").iterdir())
    assert len(folders) >= 2
    for folder in folders:
        trace, data = Trace.read(folder), json.loads((folder / "trace.json").read_text())
        for part in ("spec", "numerics"):
            read = json.loads(json.dumps(dataclasses.asdict(getattr(trace, part))))
            assert read.items() >= data[part].items()
        assert trace.losses == [step["loss"] for step in data["steps"]]
        assert trace.checkpoint.path.exists()
        assert all(step.after.file().exists() for step in trace.steps)


@of(FIRST)
@pytest.mark.slow
def test_training_resumes_from_the_kept_checkpoints(stored):
    words = ["--target=cpu:eager", "--target=ipu:single", "--truestep-resume-from=kept"]
    chosen = "resume_from_another_release and (probe or ipu and awkward)"
    outcome = run_suites(stored, *words, "-k", chosen)
    assert list(outcome.verdicts.values()) == ["passed"] * 2, outcome.output


@pytest.fixture
def frozen(tmp_path):
    """The folder of the trace of format 2."""
    shutil.unpack_archive(WRITTEN[LATEST] / "frozen.zip", tmp_path / "kept")
    (folder,) = (tmp_path / "kept").iterdir()
    assert json.loads((folder / "trace.json").read_text())["format"] == 2
    return folder


def test_every_snapshot_of_format_2_shows_the_frozen_weight_that_it_lacks(frozen):
    table = runpy.run_path(str(RELEASED / "project/frozen.py"))["model"]()[0][0].weight
    steps = Trace.read(frozen).steps
    assert len(steps) > 1
    for step in steps:
        assert step.after.file().stat().st_size < table.numel()
        weights = TensorFile.open(step.after.file()).section("weights")
        (shown,) = [weight for weight in weights.values() if weight.shape == table.shape]
        assert shown.equal(table.to(shown.dtype))


def resume(folder, *words, chosen="probe", env=None):
    words += ("--truestep-resume-from=kept", "-k", f"resume_from_another_release and {chosen}")
    return run_suites(folder, *words, env=env)


@pytest.mark.slow
def test_training_resumes_from_the_trace_of_format_2(frozen, tmp_path):
    shutil.copy(RELEASED / "project/frozen.py", tmp_path)
    words = ["--target=cpu:eager", "--workload=frozen.py:model"]
    outcome = resume(tmp_path, *words, chosen="momentum")
    assert list(outcome.verdicts.values()) == ["passed"], outcome.output


@of(LATEST)
@pytest.mark.slow
def test_deepspeed_resumes_from_its_kept_checkpoints(stored):
    outcome = resume(stored, "--target=deepspeed:zero2", "--target=deepspeed:zero3")
    assert list(outcome.verdicts.values()) == ["passed"] * 2, outcome.output


@of(LATEST)
@pytest.mark.environment
def test_cerebras_resumes_from_its_kept_checkpoint(stored):
    words = ["--target=cerebras:eager", f"--target-python={interpreter('cerebras-env')}"]
    outcome = resume(stored, *words, env=environment(stored, **NO_SITE))
    assert list(outcome.verdicts.values()) == ["passed"], outcome.output
