"""The IPU trainer on the emulator: its cache, anchors, memory and waits, and the fault scripts."""

import contextlib
import dataclasses
import re
import runpy
import sys

import pytest
import torch
from driving import ROOT
from torch import nn

from truestep import Context, Progress, RunSpec, SetupError, Unsupported, Workload
from truestep.workloads.gpt import Gpt
from truestep_ipu import cache, emulator, memory, plugin, waiting
from truestep_ipu.emulator import _placement
from truestep_ipu.trainer import IpuTrainer

SPEC = RunSpec("own", optimizer="adamw")


class Net(nn.Linear):
    def __init__(self, factor, table, order):
        super().__init__(2, 2)
        self.factor, self.table = factor, torch.tensor([1.0, table])
        self.register_buffer("order", torch.tensor(order))

    def forward(self, rows):
        hidden = super().forward(rows)[:, self.order] * self.table.to(rows.device)
        hidden = nn.functional.dropout(hidden, 0.25, self.training and self.factor < 0)
        return (hidden * (self.factor if self.training else self.factor**2)).square().mean()


class Own(Workload):
    def __init__(self, factor=2.0, table=3.0, order=(0, 1)):
        self.numbers = factor, table, order

    def module(self, spec):
        return Net(*self.numbers)

    def rows(self, count, index, generator):
        return {"rows": torch.randn(count, 2, generator=generator)}


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(_placement, "_holders", type(_placement._holders)())

    def build(workload=None, spec=SPEC, config="single", options=(), **more):
        workload, options = workload or Own(), {"backend": "emulator", "ipus": "2", **dict(options)}
        context = Context(config, options, workload, workload.batch(spec, 0), 0, tmp_path, tmp_path)
        return IpuTrainer(workload.build(spec), spec, dataclasses.replace(context, **more))

    return build


def step(trainer):
    losses = []
    trainer.run([trainer.context.example], losses.append)
    return losses[0]


@pytest.mark.parametrize("change", [{"factor": 5.0}, {"table": 5.0}, {"order": (1, 0)}])
def test_a_changed_constant_gets_another_executable(build, change):
    for workload in (Own(), Own(**change)):
        trainer, model = build(workload), workload.build(SPEC)
        batch = trainer.context.example
        assert trainer.evaluate(batch) == pytest.approx(model.eval()(batch.inputs).item())
        assert step(trainer) == pytest.approx(model.train()(batch.inputs).item())


def test_changed_code_gets_another_executable_and_other_weights_do_not(
    build, tmp_path, monkeypatch
):
    for spec in (SPEC, SPEC.with_other_weights(), SPEC.replace(seed=1)):
        build(spec=spec)
    assert len(list(tmp_path.rglob("*.popef"))) == 1
    (tmp_path / "edited.py").write_text("FACTOR = 3")
    monkeypatch.setattr(sys.modules[Net.__module__], "__file__", str(tmp_path / "edited.py"))
    build()
    assert len(list(tmp_path.rglob("*.popef"))) == 2


def test_a_loaded_integer_buffer_reaches_the_device(build, tmp_path):
    saving, loading = build(Own(order=(1, 0))), build()
    step(saving)
    loading.load(saving.save(tmp_path, Progress(1, 1)), weights_only=False)
    assert cache.frozen_buffers(loading.model) == cache.frozen_buffers(saving.model)
    assert [step(loading), step(loading)] == [step(saving), step(saving)]


@pytest.mark.parametrize("observed", [True, False])
def test_only_an_observed_run_anchors_gradients(build, observed):
    assert len(build(observed=observed).executor._settings.anchors) == 2 * observed


def test_a_model_that_cannot_fit_is_named(build, monkeypatch):
    spec = RunSpec("gpt", optimizer="adamw", accumulation=9)
    for module in (memory, _placement):
        monkeypatch.setattr(module, "IPU_BYTES", 200_000)
    with pytest.raises(Unsupported, match=r"gpt does not fit: .* on IPU 1.*ipus=N"):
        build(Gpt(), spec, "pipelined")
    assert step(build(Gpt(), spec, "pipelined", {"ipus": "4"})) > 0
    monkeypatch.setattr(_placement, "IPU_BYTES", 1000)  # as if activations took the rest
    with pytest.raises(Unsupported, match=r"does not fit \(Out of memory"):
        build(Gpt(), spec, "pipelined", {"ipus": "4"})


@pytest.fixture
def crowd(build, monkeypatch):
    """Someone else, on a system of one IPU, who leaves once the trainer has said that it waits."""
    monkeypatch.setenv("TRUESTEP_EMULATED_IPUS", "1")
    monkeypatch.setattr(waiting, "_POLL_SECONDS", 0.01)

    class Crowd:
        said, stays = [], False

        def come(self):
            _placement.acquire_ipus(self, 1)

        @contextlib.contextmanager
        def doing(self, words):
            self.said.append(words)
            if not self.stays:
                _placement.release_ipus(self)
            yield

    return Crowd()


def test_the_wait_for_an_ipu_is_told(build, crowd):
    crowd.come()
    assert step(build(doing=crowd.doing)) > 0
    assert crowd.said == ["waiting for a free IPU, for up to 600 s"]


def test_the_wait_has_an_end_and_is_not_repeated(build, crowd):
    crowd.come()
    crowd.stays = True
    for has_waited in (True, False):
        crowd.said.clear()
        with pytest.raises(SetupError, match=r"no IPU came free in 2 s.*wait=TIME"):
            build(options={"wait": "2"}, doing=crowd.doing)
        assert bool(crowd.said) == has_waited


def test_a_group_that_the_system_lacks_is_named(build, crowd):
    with pytest.raises(Unsupported, match="this system has no group of 2 IPUs"):
        build(spec=SPEC.replace(replicas=2), config="replicated", doing=crowd.doing)
    assert not crowd.said


@pytest.mark.parametrize(("evaluator", "waits"), [(False, 3), (True, 2)])
def test_a_run_goes_on_unchanged_if_its_ipu_is_taken_round_an_evaluation(
    build, crowd, monkeypatch, evaluator, waits
):
    def run():
        with contextlib.closing(build(Own(factor=-2.0), doing=crowd.doing)) as trainer:
            batch = trainer.context.example
            return [value for _ in range(3) for value in (step(trainer), trainer.evaluate(batch))]

    def attach_too_late(executor, attach=emulator.PoplarExecutor.attachToDevice):
        if (executor._optimizer is None) == evaluator:
            crowd.come()
        attach(executor)

    alone = run()
    monkeypatch.setattr(emulator.PoplarExecutor, "attachToDevice", attach_too_late)
    assert run() == alone
    assert len(crowd.said) == waits


def test_each_known_failure_has_a_script_that_shows_it(monkeypatch, capsys):
    (listed,) = plugin.truestep_known_failures()
    scripts = {ROOT / name for name in re.findall(r'script = "(\S+)"', listed.read_text())}
    assert scripts == set(ROOT.glob("examples/faults/poptorch_*.py"))
    monkeypatch.setitem(sys.modules, "poptorch", emulator)
    for script in scripts:
        runpy.run_path(str(script))
        assert capsys.readouterr().out.startswith("FAULT"), script
