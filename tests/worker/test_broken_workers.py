"""A worker that breaks down is one error."""

import subprocess
import sys

import pytest
from driving import TESTBED, environment, run_suites

AROUND_THE_BREAK = "test_gradients and (gpt-fp32 or awkward or probe)"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fragile")
    words = ("--target=fragile", "--target-timeout=8", "-k", AROUND_THE_BREAK)
    return run_suites(folder, *TESTBED, *words, env=environment(cold=True))


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("crash", "the fragile worker was killed by SIGSEGV"),
        ("hang", "the fragile worker did not answer in 8 s (--target-timeout)"),
        ("raises", "the fragile worker raised RuntimeError: tile 7 is on fire"),
        ("rank_crash", "rank 1 of the fragile worker was killed by SIGSEGV"),
        (
            "rank_hang",
            "rank 1 of the fragile worker did not answer in 8 s (--target-timeout); the",
        ),
    ],
)
@pytest.mark.slow
def test_it_is_one_error_with_the_log_and_the_run_goes_on(run, config, says):
    outcomes = {c["workload"]: c["outcome"] for c in run.cases if c["config"] == config}
    assert outcomes == {"gpt": "passed", "awkward": "error", "probe": "passed"}
    reason = run.case(f"fragile:{config}-awkward")["reason"]
    assert says in reason.splitlines()[0]
    assert "the last words of the device" in reason
    assert 'odd.py", line' in reason


@pytest.mark.slow
def test_compiling_has_its_own_limit(run):
    assert run.case("fragile:slow_compile-awkward")["outcome"] == "passed"


@pytest.mark.parametrize(
    ("target", "says"),
    [
        ("absent", "No module named 'testbed.no_such_module'"),
        ("boastful", "has no gradients(), but its plugin claims 'gradients'"),
    ],
)
def test_a_failed_preflight_stops_its_target_with_one_message(tmp_path, target, says):
    targets = (f"--target={target}", "--target=cpu:eager")
    run = run_suites(tmp_path, *TESTBED, *targets, "-k", "gpt-fp32-sgd and loss_match")
    assert run.status == 1
    assert [says in case["reason"] for case in run.cases].count(True) == 1
    assert " 1 error" in run.output
    assert {case["outcome"] for case in run.cases if case["target"] == "cpu"} == {"passed"}
    assert f"nothing was judged for {target}" in run.output.splitlines()[-1]


def test_an_interpreter_without_torch_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    run = run_suites(tmp_path, f"--target-python={tmp_path / 'bare'}")
    assert run.status == 1
    assert "bare/bin/python has no torch; install it there" in run.output


def test_floods_garbage_and_lack_of_memory_are_one_error_each(tmp_path):
    says = {
        "flood": "printed over 256 MiB in one request",
        "garbage": "a reply that cannot be read",
        "wrong_reply": "returned garbage",
        "memory": "can't allocate memory",
    }
    chosen = "test_gradients and not stuck and (awkward or memory-probe)"
    run = run_suites(tmp_path, *TESTBED, "--target=unruly", "-k", chosen)
    errors = {c["config"]: c["reason"] for c in run.cases if c["outcome"] == "error"}
    assert (errors.keys(), len(run.cases)) == (says.keys(), 5)
    for config, reason in errors.items():
        assert says[config] in reason.splitlines()[0]
    assert run.case("memory-probe")["outcome"] == "passed"
    assert len(run.output) < 20_000
    assert "\x1b" not in run.output
