"""Healthy targets pass, however odd they are and however they are run."""

import shlex

import pytest
from driving import SUPPORT, TESTBED, environment, run_suites

FOUR_SUITES = {"loss_match", "checkpoint", "recompute", "masks"}
QUICKLY = "not bert_text and not throughput and not every_operator"


def passed_suites(run):
    return {case["suite"] for case in run.cases if case["outcome"] == "passed"}


@pytest.fixture(scope="module")
def appliance(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder with spaces")
    launcher = shlex.join([str(SUPPORT / "elsewhere.sh"), str(folder)])
    chosen = f"{QUICKLY} and (healthy or summed and test_gradients or beta2 and test_updates)"
    return run_suites(
        folder,
        *TESTBED,
        "--target=appliance",
        f"--target-launcher={launcher}",
        "-k",
        chosen,
        env=environment(TESTBED_MARKER="inherited"),
    )


@pytest.mark.slow
def test_a_target_that_owns_its_loop_and_shows_only_weights_passes(appliance):
    healthy = [case for case in appliance.cases if case["config"] == "healthy"]
    assert {case["outcome"] for case in healthy} == {"passed", "unsupported"}, appliance.output
    for check in ("test_gradients", "test_updates"):
        for precision in ("fp32", "bf16"):
            alike = [c for c in healthy if check in c["id"] and precision in c["id"]]
            assert {c["outcome"] for c in alike if c["workload"] != "branching"} == {"passed"}


@pytest.mark.parametrize("spec", ["gpt-fp32-sgd", "gpt2-bf16-sgd"])
@pytest.mark.slow
def test_weights_alone_reveal_a_wrong_gradient(appliance, spec):
    case = appliance.case(f"test_gradients[appliance:summed-{spec}")
    assert case["outcome"] == "failed"
    assert "×3, the number of micro-batches" in case["reason"]


@pytest.mark.slow
def test_the_probe_reveals_a_wrong_optimizer(appliance):
    case = appliance.case("test_updates[appliance:beta2-probe-fp32-adamw-cosine")
    assert case["outcome"] == "failed"


@pytest.mark.slow
def test_the_launcher_left_the_worker_only_the_work_folder(appliance):
    (target,) = appliance.results["targets"]
    assert target["versions"]["marker"] == "absent"
    assert (target["backend"], target["hardware"]) == ("stand_in", False)


@pytest.mark.slow
def test_a_target_that_never_repeats_itself_passes(tmp_path):
    run = run_suites(tmp_path, *TESTBED, "--target=jittery", "-k", f"{QUICKLY} and not awkward")
    assert run.status == 0, run.output
    assert passed_suites(run) == FOUR_SUITES | {"damage", "operators", "memory"}
    compared = [case["bit_exact"] for case in run.cases if case.get("bit_exact") is not None]
    assert len(compared) > 15
    assert not any(compared)


def test_frozen_weights_may_stay_in_fp32(tmp_path):
    words = ("--target=wide_frozen", "--workload=awkward", "-k", "test_gradients and bf16")
    run = run_suites(tmp_path, *TESTBED, *words)
    assert set(run.verdicts.values()) == {"passed"}, run.output


def test_exact_gradients_on_the_probe_do_not_pass_for_an_ignored_precision(tmp_path):
    words = ("--truestep-level=full", "-k", "test_gradients and probe-bf16 and acc3")
    run = run_suites(tmp_path, *TESTBED, "--target=late_mean", *words)
    assert set(run.verdicts.values()) == {"passed"}, run.output


@pytest.mark.slow
def test_ddp_on_four_ranks_passes(tmp_path):
    chosen = "(gpt-fp32 or awkward) and (gradients or updates or replicas or continues or split)"
    run = run_suites(tmp_path, "--target=cpu:ddp", "--target-ranks=4", "-k", chosen)
    assert run.status == 0, run.output
    assert len(run.cases) > 8
    assert all("rep4" in case["id"] and case["outcome"] == "passed" for case in run.cases)


@pytest.mark.slow
def test_xdist_gives_the_same_verdicts_and_leaves_benchmarks_out(tmp_path):
    arguments = (*TESTBED, "--target=cpu:eager", "--target=faulty:summed", "-k")
    chosen = "gpt-fp32-sgd or gpt_unit or awkward and loss_match"
    serial = run_suites(tmp_path, *arguments, chosen)
    parallel = run_suites(tmp_path, *arguments, chosen, "-n", "2")
    untimed = {c["id"]: c["outcome"] for c in serial.cases if c["suite"] != "throughput"}
    assert {"passed", "failed", "known"} <= set(untimed.values())
    assert len(untimed) == len(serial.cases) - 2
    assert parallel.verdicts == untimed
    assert "2 benchmarks were left out" in parallel.output
    assert "--benchmark-only" in parallel.output
    assert "truestep: cpu runs on the CPU" in parallel.output
