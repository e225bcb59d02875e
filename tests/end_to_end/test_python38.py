"""The `cpu` target in Python 3.8 with torch 2.0. `test_slurm.py` runs the `ipu` target there."""

import re
import subprocess

import pytest
from driving import ROOT, run_suites
from environments import python38

pytestmark = pytest.mark.environment


@pytest.fixture
def python():
    return python38()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    return run_suites(folder, "--target=cpu", f"--target-python={python38()}", "-k", "not every_op")


def test_truestep_is_not_installed_there(python):
    done = subprocess.run([python, "-I", "-c", "import truestep"], capture_output=True, text=True)
    assert "No module named 'truestep'" in done.stderr


@pytest.mark.verify
def test_opinfo_needs_no_expecttest_and_raises_no_alarm(python, tmp_path):
    run = run_suites(tmp_path, "--target=cpu:eager", f"--target-python={python}", "-k", "every_op")
    (case,) = run.cases
    assert (case["outcome"], len(case["operators"]) > 450) == ("passed", True), run.output


def in_this_torch(run):
    return [case for case in run.cases if not re.search(r"-muon|-adafactor|\.fused", case["id"])]


def test_the_quick_level_passes_whole(run):
    assert run.status == 0, run.output
    assert {case["outcome"] for case in in_this_torch(run)} == {"passed", "known"}
    assert "torch 2.0.0 has no Muon" in run.case("test_updates", "-muon")["reason"]
    versions = run.results["targets"][0]["versions"]
    assert (versions["python"][:4], versions["torch"][:4]) == ("3.8.", "2.0.")
    assert versions["transformers"] == "4.29.2"


def test_fp16_runs_and_the_plugin_says_that_it_supplied_it(run):
    narrow = [case for case in run.cases if "-fp16-" in case["id"]]
    assert {case["config"] for case in narrow if case["outcome"] == "passed"} == {"eager", "ddp"}
    assert "the plugin rounds products to fp16" in run.output.splitlines()[-1]


def test_the_twin_rounds_a_bias_gradient_as_autocast_does(python, tmp_path):
    options = ("--target=cpu:eager", f"--target-python={python}", "--truestep-level=full")
    run = run_suites(tmp_path, *options, "-k", "test_gradients and fp16 and gpt_unit")
    assert set(run.verdicts.values()) == {"passed"}, run.output


def test_the_plugins_fp16_rounds_and_overflows_both_ways(python):
    script = """
import runpy, sys, torch
rounded_products = runpy.run_path(sys.argv[1])["RoundedProducts"]
weight = torch.full((1, 1), 1 + 2.0**-12, requires_grad=True)
with rounded_products():
    product = torch.nn.functional.linear(torch.ones(1, 1), weight)
(product * 2.0**16).backward()
print(product.item(), weight.grad.item())
"""
    module = ROOT / "plugins" / "truestep_torch" / "old_half.py"
    assert subprocess.check_output([python, "-c", script, module], text=True) == "1.0 inf\n"


def test_a_workload_whose_library_is_missing_is_unsupported(python, tmp_path):
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    site = "lib/python3.8/site-packages"
    for package in (python.parents[1] / site).iterdir():
        if not package.name.startswith("transformers"):
            (tmp_path / "venv" / site / package.name).symlink_to(package)
    options = ("--target=cpu:eager", f"--target-python={tmp_path / 'venv'}")
    run = run_suites(tmp_path, *options, "-k", "test_gradients")
    assert run.status == 0, run.output
    needy = [case for case in run.cases if case["workload"] in ("bert", "gpt2")]
    assert {(case["outcome"], case["reason"]) for case in needy} == {
        ("unsupported", f"workload {name} needs transformers in the target's interpreter")
        for name in ("bert", "gpt2")
    }
    assert {case["outcome"] for case in in_this_torch(run) if case not in needy} == {"passed"}
