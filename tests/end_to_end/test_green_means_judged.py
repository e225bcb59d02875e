"""Whole runs that once ended green with something unjudged, and narrowed ones that must stay so."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from driving import SUITES, TESTBED, command, environment, run_suites

from truestep.frontends.pytest_glue.outcomes import CENTRAL_CHECKS
from truestep.results.storage.records import Gap
from truestep_suites.table import TABLE

GAPPY = ("--truestep-plugin=testbed.gappy",)
PROBE = ("-k", "test_updates and probe")
ONE = "loss_match::test_gradients[cpu:eager-gpt-fp32-sgd-acc3]"
LOSS_MATCH = SUITES / "truestep_suites/test_loss_match.py"
EVERYTHING_RAISES = """[[failure]]
target = "gappy"
cases = "*"
raises = "*"
versions = { torch = ">=2" }
reason = "it is new"
"""
OWN_CHECKS = """
import pytest
from truestep import RunSpec
from truestep.testing import cases
probe = cases(lambda scope: [scope.shape(RunSpec("probe"))])
@probe
def test_own(device, spec):
    if device.config.name == "slots":
        pytest.skip("not here")
    assert device.train(spec, steps=1).steps
@probe
def test_speed(stopwatch, spec):
    stopwatch.time(spec, rounds=2, judged_as=spec.replace(serialization=2))
"""


def gaps(run):
    """Those that keep the run from being green."""
    listed = (Gap(**gap) for gap in run.results["gaps"])
    return {gap.name: gap.reason for gap in listed if gap.blocks}


def test_the_central_checks_exist():
    for name in CENTRAL_CHECKS:
        suite, test = name.split("::")
        assert test in TABLE[suite]


def test_each_named_thing_without_a_verdict_is_in_every_output_and_can_be_accepted(tmp_path):
    (tmp_path / "known.toml").write_text(EVERYTHING_RAISES)
    words = [f"--target=gappy:{name}" for name in ("slots", "raises", "unable", "partial")]
    words += [
        *GAPPY,
        "--target=ipu",
        "--known-failures=known.toml",
        "--target-option=gappy.wandb=x",
    ]
    words += ["-k", "test_updates and probe and gappy"]
    run = run_suites(tmp_path, *words, "--junitxml=junit.xml", "--truestep-html=report.html")
    assert run.status == 1, run.output
    assert set(run.verdicts.values()) == {"passed", "known", "unsupported"}
    expected = {
        "ipu": "none of its cases was selected",
        "gappy:raises": "a known failure stopped it",
        "gappy:unable": "it cannot",
        "gappy.wandb": "only the convergence suite",
        "gappy.muon": "no rule for it",
        "gappy.optimizer_state": "shows no exp_avg, exp_avg_sq, only m",
    }
    assert gaps(run).keys() == expected.keys()
    *_, cure, last = run.output.splitlines()
    failures = [one.text for one in ElementTree.parse(tmp_path / "junit.xml").iter("failure")]
    for name, why in expected.items():
        line = f"not judged: {name}: {gaps(run)[name]}"
        assert why in line
        assert line in run.output
        assert line in failures
        assert name in last
        assert f"not judged: {name}" in (tmp_path / "report.html").read_text()
    assert "in gappy:partial, nothing was offloaded" in last

    (tmp_path / "pytest.ini").write_text("[pytest]\ntruestep_accept_gap = typo\n")
    flags = cure.rpartition(": ")[2].split()
    accepted = run_suites(tmp_path, *words, *flags, "-c", "pytest.ini")
    assert (accepted.status, gaps(accepted)) == (0, {}), accepted.output
    assert "accepted gap: gappy.muon: no rule for it" in accepted.output
    assert "--truestep-accept-gap typo matches no gap" in accepted.output


@pytest.mark.slow
def test_under_xdist_a_deselected_target_is_a_gap_and_a_mistyped_case_is_refused(tmp_path):
    words = ["--target=cpu:eager", "-n1", f"--truestep-case={ONE}"]
    run = run_suites(tmp_path, *words, "--target=ipu", paths=[LOSS_MATCH])
    assert (run.status, list(gaps(run))) == (1, ["ipu"]), run.output
    run = run_suites(tmp_path, *words, "--truestep-case=typo", paths=[LOSS_MATCH])
    assert (run.status, "no case is typo" in run.output) == (4, True), run.output


@pytest.mark.slow
def test_a_model_without_judged_gradients_is_not_green_but_a_rerun_of_the_other_is(tmp_path):
    words = [*GAPPY, "--target=gappy:picky", "--workload=awkward", "--workload=gpt"]
    chosen = "test_gradients[ and fp32-sgd or test_updates and fp32-momentum"
    run = run_suites(tmp_path, *words, "-k", chosen)
    assert (run.status, list(gaps(run))) == (1, ["gappy:picky/gpt"]), run.output
    assert "gradients were not judged" in gaps(run)["gappy:picky/gpt"]
    node = f"{LOSS_MATCH}::test_gradients[gappy:picky-awkward-fp32-sgd-acc3]"
    rerun = run_suites(tmp_path, *words, paths=[node])
    assert rerun.status == 0, rerun.output
    assert "the run was narrowed by the choice of files" in rerun.output


def test_a_backward_pass_that_cannot_be_held_to_its_forward_pass_is_a_gap(tmp_path):
    words = ["--target=cpu:eager", "--workload=tape_models:complex_through_numpy"]
    run = run_suites(tmp_path, *words, "-k", "test_gradients and fp32-sgd and not checkpointing")
    assert (run.status, set(run.verdicts.values())) == (1, {"passed"}), run.output
    assert "the backward pass of Rotated is not judged" in gaps(run)["cpu.own_backward"]


def test_own_checks_are_green_unless_they_skip_or_leave_a_speed_unchecked(tmp_path):
    (tmp_path / "test_own.py").write_text(OWN_CHECKS)
    words = [*GAPPY, *(f"--target=gappy:{name}" for name in ("healthy", "slots", "partial"))]
    words += ["--truestep-accept-gap=gappy.muon", "-k", "(test_own and not speed) or partial"]
    run = run_suites(tmp_path, *words, paths=["test_own.py"])
    assert (run.status, list(gaps(run))) == (1, ["gappy:slots", "gappy:partial"]), run.output
    speed = run.case("test_speed")["throughput"]
    assert (speed["valid"], "could not be checked" in speed["invalid_because"]) == (False, True)


def test_settings_that_no_case_used(tmp_path):
    (tmp_path / "kept/other").mkdir(parents=True)
    (tmp_path / "kept/other/trace.json").touch()
    (tmp_path / "pytest.ini").write_text("[pytest]\ntarget_option = wandb=x\n")
    words = ["-c", "pytest.ini", "--target=cpu:eager", "--target-option=compiler=inductor"]
    words += ["--truestep-resume-from=kept", "--truestep-save-to=new"]
    run = run_suites(tmp_path, *words, "-k", "probe and (test_updates or from_another_release)")
    assert run.status == 1
    assert gaps(run).keys() == {"cpu.compiler", "cpu.resume_from", "cpu.save_to"}, run.output
    assert "and not for cpu.wandb" in run.output


@pytest.mark.slow
def test_last_failed_runs_all_that_a_preflight_stopped_and_needs_no_other_target(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    words = ["truestep", "run", "--target=cpu:eager", *GAPPY, "--target=gappy:healthy"]
    words += ["-k", "probe and (test_gradients or test_updates)", "--truestep-json=results.json"]
    assert command(tmp_path, *words, "--target-python=gappy=/bin/false").status == 1
    again = command(tmp_path, *words, "--lf")
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [(case["target"], case["outcome"]) for case in cases] == [("gappy", "passed")] * 2
    assert again.status == 0, again.output
    assert "narrowed by -k, --lf" in again.output


@pytest.mark.slow
def test_compile_says_in_its_last_line_that_it_generated_no_code(tmp_path):
    run = run_suites(tmp_path, "--target=cpu:compile", *PROBE)
    assert run.status == 0, run.output
    assert "in cpu:compile, no code was generated" in run.output.splitlines()[-1]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "full", [("--truestep-json", "--junitxml"), ("--truestep-html", "--benchmark-json")]
)
def test_a_full_disk_for_some_outputs_loses_no_other_and_no_diagnosis(tmp_path, full):
    flags = ("--truestep-json", "--truestep-html", "--junitxml", "--benchmark-json")
    for flag in flags:  # through links, which must stay links
        (tmp_path / flag[2:]).symlink_to("/dev/full" if flag in full else f"{flag[2:]}.real")
    words = [*TESTBED, "--target=faulty:summed", *(f"{flag}={flag[2:]}" for flag in flags)]
    chosen = "gpt-fp32-sgd and (test_gradients or test_training_step)"
    run = command(tmp_path, "truestep", "run", *words, "-k", chosen)
    assert (run.status, "Traceback" in run.output) == (1, False), run.output
    assert "likely cause" in run.output
    assert run.output.count("cannot be written: No space left") == 2
    for flag in flags:
        assert (tmp_path / flag[2:]).is_symlink()
        assert flag in full or "faulty:summed" in (tmp_path / flag[2:]).read_text()


def test_writing_to_a_redirected_stdout_keeps_the_log(tmp_path):
    code = (
        "import pathlib; from truestep.results.storage.files import write_whole; "
        "print('a', flush=True); write_whole(pathlib.Path('/dev/stdout'), 'b\\n'); print('c')"
    )
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, env=environment(), check=True)
    assert (tmp_path / "log").read_text() == "a\nb\nc\n"


def test_a_run_of_a_projects_other_tests_owes_no_verdict_unless_it_names_a_target(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ntarget = ipu\n")
    (tmp_path / "test_own.py").write_text(f"{OWN_CHECKS}\ndef test_plain(): pass\n")
    assert command(tmp_path, "pytest", "-k", "plain").status == 0
    run = command(tmp_path, "pytest", "-k", "plain", "--require-hardware")
    assert (run.status, run.output.splitlines()[-1]) == (1, "truestep: nothing was judged for ipu")
