"""What spares the reference time and memory on a large model changes no answer."""

import sys

import pytest
import torch
from in_process import Bench

from truestep import RunSpec
from truestep.engine.oracles import model as oracle
from truestep.engine.oracles import widened
from truestep.engine.oracles.model import CpuModel
from truestep.engine.oracles.optimizer import CpuOptimizer

ONLY_IN_USE = "linear", "without_bias", "convolution", "attention", "table", "normed"
ANY_WAY = "recurrent", "listed", "through_numpy", "written"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.workloads.own.pattern._WORTH_COPYING", 1)
    monkeypatch.setattr(widened, "_BLOCK", 1)
    return Bench(tmp_path)


def trained(bench, info, fault=None):
    return bench.train(RunSpec(info.name, micro_batch=4), fault, workload=info, steps=1)


def assert_right_verdicts(bench, info):
    verdict = bench.compare("gradients", trained(bench, info))
    assert (verdict.findings, verdict.judged) == ([], 5)
    assert bench.compare("gradients", trained(bench, info, "one_percent")).findings


@pytest.mark.parametrize("name", [*ONLY_IN_USE, *ANY_WAY])
def test_frozen_weights_that_are_widened_in_use_give_the_exact_gradients(bench, name, monkeypatch):
    assert_right_verdicts(bench, info := bench.surveyed("frozen_models.py", name))
    assert info not in oracle._NARROW
    assert name in ANY_WAY or info not in oracle._WIDE_AT_ONCE
    cpu = CpuModel(trained(bench, info))
    found = cpu.replay_step(cpu.trace.steps[0]).gradients
    monkeypatch.setattr(oracle, "_WIDE_AT_ONCE", {info})
    right = cpu.replay_step(cpu.trace.steps[0]).gradients
    torch.testing.assert_close(found, right, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "is_copied"),
    [
        *(("linear", True), ("unsaved", True), ("listed", True)),
        *(("with_a_closure", False), ("with_a_weights_hook", False), ("with_a_global", False)),
        ("with_an_observer", False),
    ],
)
def test_the_reference_builds_a_model_once_unless_a_copy_would_differ(bench, name, is_copied):
    info = bench.surveyed("frozen_models.py", name)
    trace, built = trained(bench, info), sys.modules["own_frozen_models"].BUILT
    built.clear()
    bench.compare("gradients", trace, with_twin=True)
    assert len(built) == (0 if is_copied else 2)
    assert_right_verdicts(bench, info)


@pytest.mark.parametrize(
    ("precision", "fault", "has_twin"),
    [("fp32", None, False), ("fp32", "one_percent", True), ("bf16", None, True)],
)
def test_a_step_gets_a_twin_unless_it_is_well_within_the_least_floors(
    tmp_path, monkeypatch, precision, fault, has_twin
):
    twins, replay = set(), CpuModel.replay

    def noting(self, *words, **how):
        twins.add(how["twin"])
        return replay(self, *words, **how)

    monkeypatch.setattr(CpuModel, "replay", noting)
    bench = Bench(tmp_path)
    verdict = bench.compare("gradients", bench.train(RunSpec("gpt", precision), fault))
    assert (0 in twins, bool(verdict.findings)) == (has_twin, bool(fault))


@pytest.mark.parametrize("fault", [None, "constant_rate"])
def test_an_update_gets_a_twin_unless_it_is_within_the_least_floors(tmp_path, monkeypatch, fault):
    kinds, update = set(), CpuOptimizer.update

    def noting(self, *words):
        kinds.add(self.is_twin)
        return update(self, *words)

    monkeypatch.setattr(CpuOptimizer, "update", noting)
    bench = Bench(tmp_path)
    verdict = bench.compare(
        "updates", bench.train(RunSpec("gpt", optimizer="adamw", schedule="cosine"), fault)
    )
    assert (True in kinds) == bool(verdict.findings) == bool(fault)
