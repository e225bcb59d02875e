"""Each target of one run has its own interpreter, launcher and options."""

import sys

import pytest
from driving import SUITES, TESTBED, run_suites

PLAN = "--truestep-plan"


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_each_target_gets_its_own_settings_from_the_file_and_the_command_line(tmp_path):
    log = tmp_path / "log"
    script(tmp_path / "bin/old", f'echo old >>{log}; exec {sys.executable} "$@"')
    script(tmp_path / "bin/typed", f'echo typed >>{log}; exec {sys.executable} "$@"')
    script(tmp_path / "bin/mark", 'TESTBED_MARKER=$1; export TESTBED_MARKER; shift; exec "$@"')
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\n"
        "target =\n  appliance:healthy\n  ipu:single\n"
        "target_python =\n  IPU = bin/old\n  cerebras=not/in/this/run\n"
        "target_launcher = appliance=bin/mark filed\n"
        "target_option =\n  ipu.backend=emulator\n  appliance.accumulation=2\n"
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    words = ["-c", tmp_path / "pytest.ini", *TESTBED, "--target-python=ipu=../bin/typed"]
    run = run_suites(elsewhere, *words, "-k", "test_gradients and gpt-fp32", "--workload=gpt")
    appliance, ipu = run.results["targets"]
    assert set(run.verdicts.values()) == {"passed"}
    assert appliance["versions"]["marker"] == "filed"
    assert appliance["options"] == {"accumulation": "2"}
    assert ipu["options"]["backend"] == "emulator"
    assert log.read_text().split() == ["typed", "typed"]
    table = next(line for line in run.output.splitlines() if line.startswith("suite "))
    assert table.split() == ["suite", "appliance", "[stand_in]", "ipu", "[emulator]"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--target-python=ipo=/usr/bin/python3"], "unknown target 'ipo' (did you mean 'ipu'?)"),
        (["--target=gpu", "--target=torch", "--target-option=deterministic=x"], "write TARGET.det"),
    ],
)
def test_a_setting_for_the_wrong_target_is_refused(tmp_path, words, says):
    run = run_suites(tmp_path, PLAN, "--target=cpu", *words, paths=[SUITES])
    assert (run.status, says in run.output) == (4, True), run.output


def test_weights_that_change_on_their_way_in_fail(tmp_path):
    run = run_suites(tmp_path, *TESTBED, "--target=half_reader", "-k", "test_handover")
    assert run.case("on_the_cpu")["outcome"] == "passed"
    assert "is not as it was saved, off by 0.0" in run.case("from_the_cpu")["reason"]
