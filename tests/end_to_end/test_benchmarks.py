"""What a benchmark reports, on a target whose clock is known."""

import json

import pytest
from driving import TESTBED, run_suites

from truestep.results.storage.records import CaseRecord, Speed, StoredFinding, mark_invalid

OWN_TEST = """
from truestep import RunSpec

def test_larger_batch(stopwatch):
    stopwatch.time(RunSpec("gpt", micro_batch=8), baseline=RunSpec("gpt"), warmup=1, rounds=5)

def test_twice(stopwatch):
    stopwatch.time(RunSpec("probe"), rounds=2)
    stopwatch.time(RunSpec("probe"), rounds=2)

def test_one_round(stopwatch):
    stopwatch.time(RunSpec("probe"), rounds=1)
"""
LATER_FAILURE = """
import numpy
from truestep import Finding, RunSpec, Verdict

def test_timed(stopwatch):
    stopwatch.time(RunSpec("probe"), rounds=2)

def test_wrong(device):
    known = Finding("forward", 1, "excused", hint="not this", cause="other")
    bare = Finding("gradient", numpy.int64(1), 0, numpy.float32(0.5), 0.1, detail="is off")
    explained = Finding("update", 1, "w", hint="it is summed", cause="summed")
    device.report("", RunSpec("probe"), Verdict([explained, bare, known]))
"""
EXCUSE = """[[failure]]
target = "*"
cases = "*"
stage = "forward"
tensors = "excused"
versions = { torch = ">=2" }
reason = "why"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    (folder / "test_own.py").write_text(OWN_TEST)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    words = [*TESTBED, "--target=clockwork", "--target-option=profile=my profiles"]
    words += ["--benchmark-save=first", "--benchmark-json=timed.json"]
    return run_suites(folder, *words, paths=["test_own.py"])


def test_only_the_timed_steps_count(run):
    figure = run.case("test_larger_batch")["throughput"]
    assert figure["step_seconds"] == pytest.approx(0.18)
    assert figure["samples_per_second"] == pytest.approx(8 / 0.18)
    assert figure["tokens_per_second"] == pytest.approx(8 * 12 / 0.18)
    assert figure["spread"] == pytest.approx(0, abs=1e-6)
    assert figure["startup_seconds"] == pytest.approx(7)
    assert figure["warmup_seconds"] == pytest.approx(30.18)
    assert (figure["peak_memory"], figure["memory_of"], figure["valid"]) == (8000, "device", True)


def test_a_sweep_gives_ratios_to_its_baseline(run):
    speed = pytest.approx((8 / 0.18) / (2 / 0.12))
    sweep = {"axis": "batch", "value": "8", "speed": speed, "memory": 4.0}
    assert run.case("test_larger_batch")["throughput"]["sweep"] == sweep
    assert "batch 8: speed ×2.67, memory ×4.00" in run.output


def test_a_second_timing_in_one_test_is_refused(run):
    assert "time one spec to a test" in run.case("test_twice")["reason"]


def test_a_timing_that_fails_gives_its_error_and_no_warning(run):
    assert "rounds of 2 or more" in run.case("test_one_round")["reason"]
    assert "not used at all" not in run.output


def test_the_profile_is_the_stacks_own(run, folder):
    file = folder / "my profiles" / "clockwork.default-gpt-fp32-sgd-mb8" / "rank0.trace.json"
    assert "aten::addmm" in {event["name"] for event in json.loads(file.read_text())["traceEvents"]}


@pytest.mark.slow
def test_a_saved_benchmark_can_be_compared(run, folder):
    words = [*TESTBED, "--target=clockwork", "-k", "larger", "--benchmark-compare"]
    again = run_suites(folder, *words, "--benchmark-compare-fail=median:1%", paths=["test_own.py"])
    assert (again.status, "(0001_first)" in again.output) == (0, True), again.output


@pytest.mark.slow
def test_the_speed_of_a_wrong_step_is_invalid_and_recompute_saves_memory(tmp_path):
    words = [*TESTBED, "--target=faulty:summed", "--truestep-level=full", "--benchmark-only"]
    words += ["--benchmark-json=timed.json", "-k", "training_step or (recompute and gpt_mini)"]
    run = run_suites(tmp_path, *words)
    wrong, right = (run.case(part)["throughput"] for part in ("training_step", "recompute"))
    assert wrong["invalid_because"].startswith("gradients differ at step 1 on faulty:summed")
    assert "INVALID: gradients differ" in run.output
    assert (run.status, run.case("training_step")["stage"]) == (1, "gradient")
    timed = json.loads((tmp_path / "timed.json").read_text())["benchmarks"]
    assert [benchmark["extra_info"]["valid"] for benchmark in timed] == [False, False]
    assert right["invalid_because"] == f"{run.case('training_step')['id']} failed"
    assert right["sweep"]["memory"] < 0.9


def test_a_benchmark_takes_the_known_failures_of_the_checks(tmp_path):
    entry = EXCUSE.replace('cases = "*"', 'cases = "loss_match::test_gradients[*"')
    entry = entry.replace('"forward"', '"gradient"').replace('tensors = "excused"', "factor = 3")
    (tmp_path / "known.toml").write_text(entry)
    words = ["--target=faulty:summed", "--benchmark-only", "--known-failures=known.toml"]
    run = run_suites(tmp_path, *TESTBED, *words)
    (timed,) = run.cases
    assert (run.status, timed["outcome"], timed["throughput"]["valid"]) == (0, "known", False)


def test_a_failure_elsewhere_in_the_configuration_makes_it_invalid():
    def case(config, outcome, **more):
        return CaseRecord(id="x", target="t", config=config, outcome=outcome, **more)

    timed = [case(config, "passed", throughput=Speed(samples_per_second=1)) for config in "ab"]
    mark_invalid([*timed, case("a", "failed"), case("b", "unsupported")])
    assert [c.throughput.invalid_because for c in timed] == ["x failed", None]


def test_a_fault_of_one_model_leaves_the_figures_of_another_valid():
    timed = [
        CaseRecord(id="x", workload=name, outcome="passed", throughput=Speed(samples_per_second=1))
        for name in "ab"
    ]
    found = (StoredFinding(tensor="Swish", kind="not_the_derivative"),)
    mark_invalid([*timed, CaseRecord(id="y", workload="a", outcome="failed", findings=found)])
    assert [c.throughput.invalid_because for c in timed] == ["y failed", None]


def test_a_later_failure_names_its_cause_and_voids_the_figure_in_both_files(tmp_path):
    (tmp_path / "test_own.py").write_text(LATER_FAILURE)
    (tmp_path / "known.toml").write_text(EXCUSE)
    words = ["--target=clockwork", "--benchmark-json=timed.json", "--known-failures=known.toml"]
    run = run_suites(tmp_path, *TESTBED, *words, paths=["test_own.py"])
    wrong = run.case("test_wrong")
    assert (wrong["stage"], wrong["cause"], wrong["hint"]) == ("gradient", "summed", "it is summed")
    assert wrong["findings"][1]["error"] == 0.5
    (timed,) = json.loads((tmp_path / "timed.json").read_text())["benchmarks"]
    assert timed["extra_info"] == run.case("test_timed")["throughput"]
    assert timed["extra_info"]["invalid_because"] == f"{wrong['id']} failed"
