"""Every conformance check fails on a planted fault, and says where the fault is."""

import re
import shlex

import pytest
from driving import SUITES, TESTBED, command, run_suites
from testbed.catalog import FAULTS, IPU_FAULTS, NEAR_MISSES, SHOWN_ELSEWHERE

TARGETS = {"faulty": FAULTS, "near_miss": NEAR_MISSES, "faulty_ipu": IPU_FAULTS}
PLANTED = [(target, fault) for target, faults in TARGETS.items() for fault in faults]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("planted")


@pytest.fixture(scope="module")
def run(folder):
    def run(targets, planted):
        wanted = " or ".join(f"({f.check}[{t}:{f.name}- and {f.spec})" for t, f in planted)
        return run_suites(folder, *TESTBED, *(f"--target={t}" for t in targets), "-k", wanted)

    # Cases that the quick level runs on one configuration only need theirs to be alone.
    once = ("new_process", "pretraining_losses", "other_operators")
    alone = [(t, f) for t, f in PLANTED if f.check.endswith(once)]
    apart = [case for t, f in alone for case in run([f"{t}:{f.name}"], [(t, f)]).cases]
    together = run(TARGETS, [pair for pair in PLANTED if pair not in alone])
    together.cases.extend(apart)
    return together


@pytest.mark.parametrize(
    ("target", "fault"), PLANTED, ids=[f"{t}:{f.name}-{f.check}" for t, f in PLANTED]
)
@pytest.mark.slow
def test_the_fault_is_caught(run, target, fault):
    case = run.case(f"{fault.check}[{target}:{fault.name}-", fault.spec)
    if fault.spec == "bert_text" and "cannot be reached" in case["reason"]:
        pytest.skip(case["reason"])
    assert case["outcome"] == "failed", case["reason"]
    assert fault.stage in {finding["stage"] for finding in case["findings"]}, case["reason"]
    assert fault.says in case["reason"]


def test_every_check_has_a_fault():
    files = [path for path in SUITES.rglob("test_*.py") if path.stem != "test_throughput"]
    checks = {name for path in files for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert checks == {fault.check for fault in FAULTS} | SHOWN_ELSEWHERE


@pytest.mark.slow
def test_a_failure_reads_as_a_diagnosis(run):
    lines = run.case("test_gradients[faulty:last_only-")["reason"].splitlines()
    assert lines[0] == (
        "gradients differ at step 1 on faulty:last_only (gpt, fp32, sgd, 3 micro-batches)"
    )
    assert lines[1] == "  28 of 28 tensors are over their limit; the loss matches"
    assert re.fullmatch(r"  worst: \S+, off by \d+%, limit 0.012% \(from fp32 noise\)", lines[2])
    assert run.status == 1
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_only_the_faulty_tensor_is_blamed(run):
    findings = run.case("test_gradients[faulty:norm_lost-")["findings"]
    assert [(f["step"], f["tensor"]) for f in findings] == [(1, "blocks.1.mlp_norm.weight")]


@pytest.mark.slow
def test_a_failure_keeps_every_layers_error_and_both_loss_curves(run):
    case = run.case("test_gradients[faulty:norm_lost-")
    over = [layer["tensor"] for layer in case["layers"] if layer["error"] > layer["limit"]]
    assert (len(case["layers"]), over) == (28, ["blocks.1.mlp_norm.weight"])
    assert [len(points) for points in case["curves"].values()] == [3, 3]


@pytest.mark.slow
def test_a_fault_on_the_emulator_says_so(run):
    assert "[emulator]" in run.case("faulty_ipu:summed")["reason"].splitlines()[0]


@pytest.mark.slow
def test_failing_traces_are_kept_and_nothing_else(run, folder):
    assert list((folder / ".truestep" / "runs").iterdir()) == []
    kept = re.findall(r"traces: (.*)", run.output)[0]
    assert list((folder / kept).glob("*/trace.json"))


@pytest.mark.slow
def test_the_rerun_command_fails_the_same_way(run, folder):
    case = run.case("test_gradients[faulty:dropped-")
    again = command(folder, *shlex.split(case["rerun"]))
    assert "1 failed" in again.output
    assert case["reason"] in again.output
