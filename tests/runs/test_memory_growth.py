"""Memory that grows with each step fails, and memory that only settles does not."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from driving import ROOT, environment
from in_process import Bench

from truestep import RunSpec, SetupError, Unsupported
from truestep.testing import assert_memory_is_steady
from truestep.worker.timing import read_memory

PROBE = RunSpec("probe", optimizer="adamw")


def findings(folder, trainer="truestep_torch.trainer:TorchTrainer", fault=None, spec=PROBE):
    bench, found = Bench(folder), []
    device = SimpleNamespace(
        ask=lambda spec, ask: [read_memory(bench.rank, bench.job(spec, fault, trainer), ask)],
        report=lambda what, spec, verdict: found.append(verdict.findings),
        require_operators=lambda: None,
        backend=SimpleNamespace(name="cpu"),
    )
    assert_memory_is_steady(device, spec)
    return found[0]


@pytest.mark.parametrize("name", ["Recent", "LateWorkspace", "Cycles", "Sawtooth"])
def test_memory_that_settles_raises_no_alarm(tmp_path, name):
    assert findings(tmp_path, f"hoarders:{name}") == []


def test_a_leak_in_some_steps_is_found_with_its_size(tmp_path):
    (found,) = findings(tmp_path, "hoarders:EveryTenth")
    assert (found.cause, found.operator) == ("step_leaks", "")
    assert found.detail.startswith("grows by 960 bytes with each step")


def test_the_operator_that_leaks_is_named_alone(tmp_path):
    (found,) = findings(tmp_path, fault="kernel_leaks", spec=RunSpec("gpt"))
    assert (found.cause, found.tensor) == ("kernel_leaks", "aten.native_layer_norm_backward")
    assert found.detail.startswith("keeps 20.0 KiB of the 20.0 KiB that each step adds, in 5 calls")


def test_a_target_that_cannot_show_its_memory_says_so(tmp_path):
    with pytest.raises(Unsupported, match="does not show the device's memory"):
        findings(tmp_path, "hoarders:Blind")
    with pytest.raises(SetupError, match="memory_in_use gave str"):
        findings(tmp_path, "hoarders:Wordy")


TRIPS = """
import torch, python_device
from truestep_torch.memory import trips_during
device = torch.device(torch._C._get_privateuse1_backend_name())
ops = torch.library.Library("mine", "DEF")
for name, kernel in {"stays": lambda x: x + 1, "goes": lambda x: (x.cpu() + 1).to(device)}.items():
    ops.define(f"{name}(Tensor x) -> Tensor")
    ops.impl(name, kernel, "PrivateUse1")
def work():
    x = torch.ops.mine.stays(torch.ones(3).to(device))
    x = torch.ops.mine.goes(torch.ops.mine.goes(x))
    x.cpu(), float(x.sum())
print(trips_during(work, device))
"""


@pytest.mark.slow
def test_only_the_operator_that_goes_through_the_host_is_listed():
    env = environment(ROOT / "examples", cold=True)
    done = subprocess.run([sys.executable, "-c", TRIPS], env=env, capture_output=True, text=True)
    assert done.stdout.strip() == "{'mine.goes': 2}", done.stderr
