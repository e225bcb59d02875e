"""Plugins and checks that were written against a release still run, to the same verdicts."""

import json
import re
import shutil

import pytest
from driving import ROOT, SUITES, command, environment, run_suites

RELEASED = ROOT / "tests/released"
WRITTEN = RELEASED / "written"
pytestmark = pytest.mark.slow


def by_id(path):
    return {case["id"]: case for case in json.loads(path.read_text())["cases"]}


# The stored results also hold checks that called what no user page shows, and that are gone.
RETIRED = re.compile("judge_by_name|request_a_service|first_difference")
BEFORE = {n: case for n, case in by_id(WRITTEN / "results.json").items() if not RETIRED.search(n)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The user's project, after one more night in its history."""
    folder = shutil.copytree(RELEASED / "project", tmp_path_factory.mktemp("released") / "project")
    shutil.copytree(WRITTEN / "history", folder / "history")
    words = "truestep nightly --truestep-plugin truestep_sample.plugin --target sample -n 0"
    words += " --target-option sdk=2.0 --known-failures known_failures.toml --history history"
    words += " --truestep-json results.json --benchmark-skip -k"
    env = environment(folder, RELEASED_SURFACE=str(WRITTEN / "surface.json"))
    outcome = command(folder, *words.split(), "test_stored or test_uncommon", env=env)
    assert outcome.status == 1, outcome.output
    return folder


@pytest.mark.parametrize("name", [name for name in BEFORE if "throughput" not in BEFORE[name]])
def test_a_check_has_its_released_verdict_and_record(project, name):
    before, now = BEFORE[name], by_id(project / "results.json")[name]
    assert now["outcome"] == before["outcome"], now.get("reason")
    assert [key for key in before if key not in now] == []
    assert now.get("damage") == before.get("damage")
    if before["outcome"] == "known":
        assert now["reason"] == before["reason"]
    for old, new in zip(before["findings"][:1], now["findings"][:1], strict=True):
        assert (new["stage"], old.keys() - new.keys()) == (old["stage"], set())
        assert bool(new["hint"]) >= bool(old["hint"])


def test_a_note_reaches_the_results(project):
    (target,) = json.loads((project / "results.json").read_text())["targets"]
    assert "a note of our own" in target["notes"]


def test_a_new_night_joins_the_old_history(project):
    for file in (WRITTEN / "history").rglob("*.json"):
        assert (project / file.relative_to(WRITTEN)).read_bytes() == file.read_bytes()
    old, new = (len(list(root.glob("history/nights/*"))) for root in (WRITTEN, project))
    assert new == old + 1
    said = command(project, "truestep", "report", "history").output
    assert "warning" not in said
    assert re.search(r"Since .*sample_sdk 1\.0 → 2\.0", said)


def test_old_results_compare_with_new_ones(project):
    old = {**json.loads((WRITTEN / "results.json").read_text()), "cases": list(BEFORE.values())}
    (project / "old.json").write_text(json.dumps(old))
    outcome = command(project, "truestep", "compare", "old.json", "results.json")
    assert outcome.status == 0, outcome.output
    assert "0 broke, 0 dropped" in outcome.output


@pytest.mark.parametrize("written", ["written", "written-05fada5"])
def test_the_generated_plugin_passes_its_own_check_the_example_and_a_suites_case(written, tmp_path):
    plugin = shutil.copytree(RELEASED / written / "truestep-npu", tmp_path / "truestep-npu")
    example = shutil.copytree(RELEASED / written / "own_model", plugin / "own_model")
    # What pip would write, so that the plugin is found by its entry point.
    settings = (plugin / "pyproject.toml").read_text()
    group, entry = re.search(r"\[project\.entry-points\.(.*)\]\n(.*)", settings).groups()
    (info := plugin / "truestep_npu-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: truestep-npu\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    chosen = "odd_batch or test_mine or (test_resume_continues_the_same_run and probe)"
    paths = ("tests", example, SUITES)
    outcome = run_suites(plugin, "-c", "pyproject.toml", "-k", chosen, paths=paths)
    assert {case["target"] for case in outcome.cases} == {"npu"}, outcome.output
    assert {case["suite"] for case in outcome.cases} == {"npu", "mine", "checkpoint"}
    assert set(outcome.verdicts.values()) == {"passed"}, outcome.output
    assert outcome.case("test_speed")["throughput"]["valid"]
