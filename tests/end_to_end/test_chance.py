"""A failure says whether it repeats, and a soak finds one that is rare."""

import pytest
import torch
from driving import SUITES, TESTBED, command, run_suites

from truestep.findings.recurrence import Recurrence
from truestep.results.report.grouping import groups
from truestep.results.storage.records import LiveCase
from truestep.worker.chance.spread import Spread

PLANTS = """
from truestep.protocol.messages import TrainerWrapper

def pytest_truestep_wrap_trainer(item):
    return TrainerWrapper("faults:trainer", item.originalname.removeprefix("test_"))
"""
FAULTS = """
import itertools, torch
from truestep.frontends.selftest import kernels, planted

SAVES, OWN = itertools.count(), torch.Generator()

@kernels._wrong("mm", "embedding_dense_backward")
def jitter(real, *args):
    right = real(*args)
    return right * (1 + 1e-6 * torch.randn(right.shape, generator=OWN))

class BadSave(planted.Planted):
    def save(self, root, progress):
        if not next(SAVES):
            next(self.model.parameters()).data.mul_(1.5)
        return super().save(root, progress)

def trainer(real, name):
    if lever := {"jitter": kernels.WrongKernel, "bad_save": BadSave}.get(name):
        return type("Trainer", (lever,), {"real": real, "setting": name})
    return planted.with_fault(real, name.removesuffix("_soaked").removesuffix("_again"))
"""
STACK = """
import itertools, torch
from truestep_torch.trainer import TorchTrainer

calls, right = itertools.count(), TorchTrainer.shares
library = torch.library.Library("aten", "IMPL")
library.impl("cauchy_", lambda x, *args, **kwargs: x.normal_(*args, **kwargs), "CPU")
TorchTrainer.shares = lambda *args: [2.0] if next(calls) == 1 else right(*args)
"""
CHECKS = """
import pytest
from truestep import RunSpec
from truestep.testing import *

GPT = RunSpec("gpt")

def gradients(device):
    assert_gradients_match(device.train(GPT, steps=2))

def soak(device, seconds=1.5):
    assert_repeats_agree(device, GPT, seconds)

def test_one_bad_run(device): gradients(device)
def test_one_percent(device): gradients(device)
def test_rare_call(device): soak(device, 100)
def test_rare_step(device): soak(device)
def test_jitter(device): soak(device)
def test_one_percent_soaked(device): soak(device, 0.1)
def test_draws(device): assert_draws_are_random(device, RunSpec("probe"))

def test_bad_save(device):
    resumed = device.train(GPT, 1, resume=device.train(GPT, 1, save=True).checkpoint)
    assert_same(resumed, device.train(GPT, 2)[1:])

@pytest.mark.parametrize("n", range(11))
def test_one_percent_again(device, n): gradients(device)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chance")
    for name, text in ("conftest", PLANTS), ("faults", FAULTS), ("test_own", CHECKS):
        (folder / f"{name}.py").write_text(text)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    words = ["--target=cpu:eager", "-k", "not again and not draws"]
    return run_suites(folder, *words, paths=["test_own.py"])


def test_a_steady_failure_is_run_once_more_and_keeps_its_cause(run):
    case = run.case("test_one_percent[")
    assert "repeats: yes, in 2 of 2 runs" in case["reason"]
    assert (case["cause"], case["recurrence"]["repeats"]) == ("too_large", True)


@pytest.mark.parametrize("name", ["one_bad_run", "bad_save"])
def test_an_accident_fails_and_gets_no_diagnosis(run, name):
    case = run.case(name)
    assert (case["outcome"], case["cause"]) == ("failed", "intermittent")
    seen = case["recurrence"]
    assert f"repeats: no; {seen['wrong']} of {seen['tries']} runs of 2 steps" in case["reason"]
    assert seen["wrong"] <= 2 < seen["tries"]


def test_a_soak_names_the_operator_or_the_step(run):
    call, step = run.case("rare_call"), run.case("rare_step")
    assert [finding["tensor"] for finding in call["findings"]] == ["aten.native_layer_norm"]
    assert 50 < call["recurrence"]["tries"] / call["recurrence"]["wrong"] < 300
    assert "at step 3 on" in step["reason"]
    assert "repeats: no; 1 of 3 steps went wrong" in step["reason"]
    assert "no setting is blamed: " in run.output


def test_a_soak_passes_rounding_that_varies_and_leaves_a_steady_fault_to_others(run):
    assert run.case("jitter")["outcome"] == run.case("soaked")["outcome"] == "passed"
    assert "calls of an operator; " in run.output
    assert "varied, and none was found wrong" in run.output


@pytest.mark.slow
def test_a_broken_stack_is_not_run_again_for_every_failure(folder):
    done = run_suites(folder, "--target=cpu:eager", "-k", "again", paths=["test_own.py"])
    assert [case["recurrence"].get("repeats") for case in done.cases].count(True) == 10
    assert "not run again after 10 failures that all repeat" in done.case("10]")["reason"]


@pytest.mark.slow
def test_wrong_draws_and_an_accident_are_judged_again_from_their_bundles(tmp_path):
    (tmp_path / "test_own.py").write_text(CHECKS)
    (tmp_path / "stack.py").write_text(STACK)
    words = ["--target=cpu:eager", "--target-option=import=stack.py", "-k", "draws or bad_run"]
    done = run_suites(tmp_path, *words, paths=["test_own.py"])
    assert [case["cause"] for case in done.cases] == ["wrong_kernel", "intermittent"]
    assert "repeat_cauchy_.py" in done.output
    for case in done.cases:
        again = command(tmp_path, "truestep", "judge", case["bundle"])
        assert again.output.endswith(f"judged again:\n{case['reason']}\n")


@pytest.mark.slow
def test_a_target_that_shows_only_weights_is_soaked_from_a_checkpoint(tmp_path):
    words = [*TESTBED, "--target=appliance:healthy", "--truestep-soak=1s", "--fault=rare_step"]
    done = command(tmp_path, "truestep", "selftest", *words)
    assert "1 of 1 faults caught; likely cause right for 1" in done.output, done.output


@pytest.mark.parametrize(("time", "says"), [("soon", "give a time"), ("inf", "come to an end")])
def test_a_bad_time_is_refused(tmp_path, time, says):
    done = run_suites(tmp_path, f"--truestep-soak={time}", paths=[SUITES])
    assert (done.status, says in done.output) == (4, True)


def test_few_of_many_noisy_results_are_judged_and_one_far_off_always_is():
    noise = torch.Generator().manual_seed(0)
    results = [[1 + 1e-5 * torch.randn(100, generator=noise), torch.ones(3)] for _ in range(500)]
    results[400][1][0] = 1.001
    spread = Spread(results[0])
    kept = [place for place, result in enumerate(results[1:], 1) if spread.add(result)]
    assert (len(kept) < 5, kept[-1], spread.outliers()) == (True, 400, 1)


@pytest.mark.parametrize(
    ("seen", "condition"),
    [
        (None, "no setting is blamed: some were not run again, and other failures do not repeat"),
        (Recurrence(True, 2, 2), "only with dropout"),
    ],
)
def test_chance_is_no_condition(seen, condition):
    def case(name, outcome="failed", settings=("dropout",), **more):
        return LiveCase(id=f"s::t[{name}]", outcome=outcome, settings=settings, **more)

    rare = {"cause": "intermittent", "hint": "rare", "recurrence": Recurrence(False, 8, 2)}
    other = {"cause": "too_large", "hint": "large", "recurrence": seen}
    records = [case(1, **rare), case(2, **rare), case(3, **other), case(4, **other)]
    found = [group.condition() for group in groups([*records, case(5, "passed", ())])]
    assert found == ["no setting is blamed: 2 of 14 repeated runs went wrong", condition]
