"""A user's own model, from a function or from transformers."""

import json
import re
import shutil

import pytest
from driving import ROOT, SUPPORT, TESTBED, run_suites

from truestep.results.units import size

EXAMPLE = ROOT / "examples" / "own_model"
MODELS = """
import torch
from torch import nn
from helper import WIDTH

class Net(nn.Module):
    def __init__(self, twist, width=WIDTH):
        super().__init__()
        self.twist, self.layer, self.out = twist, nn.Linear(WIDTH, width), nn.Linear(width, width)
    def forward(self, x):
        return {"loss": self.out(self.twist(self.layer(x))).square().mean()}

def rows():
    while True:
        yield {"x": torch.randn(4, WIDTH)}

def noisy(): return Net(lambda h: h + torch.randn_like(h)), rows()
def narrow(): return Net(lambda h: h @ torch.eye(WIDTH)), rows()
def plain(): return Net(torch.tanh), rows()
def wide(): return Net(torch.tanh, 2300), rows()
def huge(): return Net(torch.tanh, 300_000), rows()
def busy(): return Net(lambda h: h.repeat(1, 9_000_000)[:, :WIDTH]), rows()
def adapted():
    model = Net(torch.tanh, 300_000).requires_grad_(False)
    model.layer.requires_grad_()
    return model, rows()
def broken(): return 1 / 0
def alone(): return Net(torch.tanh)
def lossless(): return nn.Linear(WIDTH, 2), [torch.randn(4, WIDTH)]
def ragged(): return Net(torch.tanh), [{"x": torch.randn(4, WIDTH), "name": "four"}]
def needy(): import no_such_library
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models" / "helper.py").write_text("WIDTH = 6")
    (tmp_path / "my models" / "nets.py").write_text(MODELS, encoding="utf-8-sig", newline="\r\n")
    return tmp_path


def own(*names):
    return [f"--workload=my models/nets.py:{name}" for name in names]


@pytest.mark.slow
def test_every_suite_applies_to_the_example_as_a_module(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "mine")
    run = run_suites(tmp_path, "--target=cpu:eager", "--workload=mine.models:classifier")
    passed = {case["suite"] for case in run.cases if case["outcome"] == "passed"}
    assert passed >= {"loss_match", "checkpoint", "recompute", "masks", "handover", "throughput"}
    assert run.status == 0, run.output
    assert {case["workload"] for case in run.cases} == {"classifier"}


def test_the_example_checks_run_on_the_ipu_from_another_node(tmp_path):
    launcher = f"--target-launcher={SUPPORT / 'elsewhere.sh'} {tmp_path}"
    run = run_suites(tmp_path, "--target=ipu:pipelined", launcher, paths=[EXAMPLE])
    assert list(run.verdicts.values()) == ["passed", "passed"], run.output
    assert run.case("test_speed")["throughput"]["valid"]
    assert "classifier: IPU 0: input layers > IPU 1: 1, 2 > IPU 0: 3" in run.output


def test_a_model_that_the_cpu_cannot_rebuild_is_judged_from_a_tape_or_is_a_gap(folder):
    wanted = "fp32-sgd and (test_gradients or test_updates) or test_resume_continues and clip0"
    wanted = f"({wanted}) and (cpu:eager or noisy and test_gradients)"
    targets = ("--target=cpu:eager", "--target=ipu:single")
    run = run_suites(folder, *targets, *own("noisy", "narrow"), "-k", wanted)
    for name in ("noisy", "narrow"):
        for check in ("test_gradients", "test_updates"):
            assert run.case(check, f"eager-{name}-fp32-sgd-acc3]")["outcome"] == "passed"
        assert run.case("test_resume", f"{name}-fp32", "clip")["outcome"] == "passed"
    assert "noisy is judged from tapes" in run.output
    compiled = run.case("test_gradients[ipu")
    assert (compiled["outcome"], "torch's randn_like" in compiled["reason"]) == (
        "unsupported",
        True,
    )
    assert (run.status, "not judged: ipu:single" in run.output) == (1, True)


@pytest.mark.slow
def test_a_large_model_gets_few_cases_and_they_catch_faults(folder):
    targets = ["--target=faulty:one_percent", "--target=faulty:optimizer_lost"]
    run = run_suites(folder, *TESTBED, *targets, *own("wide"))
    assert "wide is large, so the quick level has only" in run.output
    assert len(run.cases) == 6
    failed = {(c["config"], c["findings"][0]["stage"]) for c in run.cases if c["findings"]}
    assert failed == {("one_percent", "gradient"), ("optimizer_lost", "load")}


def test_a_small_model_with_many_activations_counts_as_large(folder):
    run = run_suites(folder, "--target=cpu:eager", "--collect-only", *own("busy", "plain"))
    assert "has 84 parameters and 54,000,0" in run.output
    assert "busy is large" in run.output
    assert "plain is large" not in run.output


def test_frozen_weights_need_less_memory_than_trained_ones(folder):
    runs = [run_suites(folder, "--target=cpu:eager", *own(name)) for name in ("adapted", "huge")]
    needs = [re.search(r"needs about ([\d.,]+ \w+) of memory", run.output)[1] for run in runs]
    assert needs == [size(90_002_400_000 * each + (1000 << 20)) for each in (8, 40)]


@pytest.mark.parametrize(
    ("workload", "says"),
    [
        (*own("huge"), "has 90,002,400,000 parameters and needs about"),
        (*own("broken"), "raised ZeroDivisionError: division by zero ("),
        (*own("alone"), "returned a Net; return (model, batches)"),
        (*own("lossless"), "gives no single loss; return a third item"),
        (*own("ragged"), "must be a dict or tuple of tensors"),
        (*own("needy"), "needs no_such_library in"),
        (*own("plane"), "has no function 'plane'; it has: Net, rows"),
        ("--workload=absent.py:net", "absent.py does not exist"),
        ("--workload=my models/nets.py", "is not complete; write FILE.py:FUNCTION"),
        ("--workload=hf:", "cannot be read"),
        ("--workload=hf:my models", "cannot be opened"),
    ],
)
def test_a_mistake_is_named_with_its_cure(folder, workload, says):
    run = run_suites(folder, workload)
    assert (run.status, says in run.output, "Traceback" in run.output) == (4, True, False), (
        run.output
    )
    assert not list(folder.glob(".truestep/runs/*"))


@pytest.mark.slow
def test_transformers_models_need_no_code(tmp_path):
    (tmp_path / "Tiny-T5").mkdir()
    config = {"model_type": "t5", "decoder_start_token_id": 0}
    (tmp_path / "Tiny-T5" / "config.json").write_text(json.dumps(config))
    names = [f"--workload=hf:{name}:shrunk" for name in ("llama", "Tiny-T5", "vit", "resnet")]
    wanted = "adamw and clip and (test_gradients or test_on_equals_off or export)"
    run = run_suites(tmp_path, "--target=cpu:eager", *names, "-k", wanted)
    assert run.status == 0, run.output
    for name in ("llama", "tiny_t5", "vit", "resnet"):
        assert run.case("test_gradients", name, "recompute]")["outcome"] == "passed"
        assert run.case("export", name)["outcome"] == "passed"
