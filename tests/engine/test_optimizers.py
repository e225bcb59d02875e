"""Optimizers as objects: the built-in ones, and one that a plugin adds."""

import dataclasses

import pytest
import torch
from driving import ROOT, environment, run_suites

from truestep import Numerics, Optimizer, RunSpec, SetupError, UpdateRule, optimizers
from truestep.engine.causes.algorithms import other_algorithms
from truestep.engine.oracles.optimizer import CpuOptimizer
from truestep.runs.planning.registry import Registry

EXAMPLE = ROOT / "examples" / "own_optimizer"
NEW = Optimizer("new", "truestep.engine.oracles.rules:Sgd", 0.5)
OTHER_VALUES = {"weight_decay": 0.5, "momentum": 0.5, "betas": (0.5, 0.6), "eps": 0.1}


@pytest.fixture(autouse=True)
def only_built_in(monkeypatch):
    monkeypatch.setattr(optimizers, "_known", {o.name: o for o in optimizers.BUILT_IN})


def problem():
    generator = torch.Generator().manual_seed(0)
    weight, *gradients = torch.randn(5, 4, 3, dtype=torch.float64, generator=generator)
    return weight, [gradient / 5**n for n, gradient in enumerate(gradients)]


def trained(spec, kind=CpuOptimizer, masks=None):
    (weight, gradients), optimizer = problem(), kind(spec, Numerics(), masks or {}, False)
    for gradient in gradients:
        weight = optimizer.update("w", weight, gradient, 1.0)
        optimizer.finish_step()
    return weight, optimizer


def its_bias(optimizer):
    """An optimizer may have another rule, and other slots, for what is no matrix."""
    weight, gradients = problem()
    bias = weight[0]
    for gradient in gradients:
        bias = optimizer.update("b", bias, gradient[0], 1.0)
        optimizer.finish_step()
    return bias


def trained_by_torch(kind, **arguments):
    weight, gradients = problem()
    optimizer = kind([weight], **arguments)
    for weight.grad in gradients:
        optimizer.step()
    return weight, optimizer.state[weight]


@pytest.mark.parametrize(
    "optimizer", [o for o in optimizers.BUILT_IN if o.name != "given"], ids=lambda o: o.name
)
def test_a_description_is_true_of_its_rule(optimizer):
    spec, mask = RunSpec(optimizer=optimizer.name), problem()[0] > 0
    weight, cpu = trained(spec)
    bias = its_bias(cpu)
    assert tuple(cpu.state) == optimizer.slots
    for name, value in OTHER_VALUES.items():
        other, its_cpu = trained(spec.replace(**{name: value}))
        matters = not (torch.equal(weight, other) and torch.equal(bias, its_bias(its_cpu)))
        assert matters == (name in optimizer.uses), name
    for slot, state in trained(spec, masks={"w": mask})[1].state.items():
        assert state["w"].expand(mask.shape)[~mask].any() == (slot != optimizer.momentum_slot), slot


@pytest.mark.parametrize(
    ("name", "cause", "kind", "arguments"),
    [
        ("adamw", "coupled_decay", torch.optim.Adam, {}),
        ("adamw", "amsgrad", torch.optim.AdamW, {"amsgrad": True}),
        ("momentum", "nesterov", torch.optim.SGD, {"nesterov": True}),
    ],
)
def test_a_suspected_algorithm_is_torchs_of_that_name(name, cause, kind, arguments):
    spec = RunSpec(optimizer=name)
    (suspect,) = [other for found, other in other_algorithms(spec) if found.id == cause]
    used = {field: getattr(spec, field) for field in spec.algorithm.uses}
    theirs, _ = trained_by_torch(kind, lr=spec.rate, **used, **arguments)
    torch.testing.assert_close(trained(spec, suspect)[0], theirs, rtol=1e-12, atol=0)
    assert not torch.allclose(trained(spec)[0], theirs, rtol=1e-8, atol=0)


def test_a_suspected_lamb_keeps_its_trust_ratio():
    spec, (weight, gradients) = RunSpec(optimizer="lamb"), problem()
    suspects = [other for _, other in other_algorithms(spec)]
    assert suspects
    for suspect in suspects:
        new = suspect(spec, Numerics(), {}, False).update("w", weight, gradients[0], 1.0)
        assert float((new - weight).norm() / weight.norm()) == pytest.approx(spec.rate)


def test_a_name_is_an_error_until_it_is_added():
    with pytest.raises(SetupError, match="'new' is unknown; choose from sgd, momentum, adamw, lam"):
        RunSpec(optimizer="new")
    optimizers.add(NEW)
    optimizers.add(dataclasses.replace(NEW))
    spec = RunSpec(optimizer="new")
    assert (optimizers.added(), spec.algorithm) == ((NEW,), NEW)
    assert (spec.needs(), spec.label) == (["new"], "bert-fp32-new")
    assert spec.hyperparameters(2) == (0.5, 0.0)


@pytest.mark.parametrize("taken", ["adamw", "lamb", "new", "dropout"])
def test_a_taken_name_adds_nothing(taken):
    with pytest.raises(SetupError, match=f"already .* named '{taken}'"):
        optimizers.add(NEW, Optimizer(taken, "other:Rule", 1.0))
    assert optimizers.added() == ()


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"name": "My-Opt"}, "lower-case"),
        ({"rule": UpdateRule}, "'module:Class'"),
        ({"default_rate": float("nan")}, "above zero"),
        ({"uses": ("beta",)}, "did you mean 'betas'"),
        ({"slots": "square_avg"}, "a tuple of names"),
        ({"momentum_slot": "velocity"}, "unknown slot"),
    ],
)
def test_a_wrong_description_is_refused(changes, says):
    with pytest.raises(SetupError, match=says):
        dataclasses.replace(NEW, **changes)


class Forgetful(UpdateRule):
    def update(self, weight, gradient, group):
        weight -= group.rate * gradient


class InPlace(UpdateRule):
    def update(self, weight, gradient, group):
        return weight.sub_(gradient.mul_(group.rate))


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ("no_such_module:Rule", "cannot be imported"),
        ("truestep.engine.oracles.rules:Missing", "cannot be imported"),
        ("torch.optim:SGD", "must extend truestep.UpdateRule"),
        ("truestep:UpdateRule", "and define update"),
        ("truestep.engine.oracles.rules:Momentum", "keeps 'momentum_buffer'; list it in the slots"),
        (f"{__name__}:Forgetful", "must return the new weight"),
    ],
)
def test_a_wrong_rule_is_told_what_to_change(rule, says):
    optimizers.add(dataclasses.replace(NEW, rule=rule))
    with pytest.raises(SetupError, match=says):
        trained(RunSpec(optimizer="new"))


def test_a_rule_that_works_in_place_spoils_no_recorded_tensor():
    optimizers.add(dataclasses.replace(NEW, rule=f"{__name__}:InPlace"))
    weight, gradient = torch.ones(2), torch.ones(2)
    twin = CpuOptimizer(RunSpec(optimizer="new"), Numerics(), {}, True)
    assert twin.update("w", weight, gradient, 1.0).tolist() == [0.5, 0.5]
    assert weight.tolist() == gradient.tolist() == [1, 1]


def test_no_bundled_trainer_runs_another_in_place_of_one_that_it_lacks():
    from truestep_deepspeed.settings import engine_config
    from truestep_ipu import emulator, options
    from truestep_torch.trainer import TorchTrainer

    optimizers.add(NEW)
    spec, model = RunSpec(optimizer="new"), torch.nn.Linear(2, 2)
    trainer = object.__new__(TorchTrainer)
    trainer.spec, trainer.model = spec, model
    config = {"zero_optimization": {}, "optimizer": {"type": "AdamW", "params": {}}}
    for build in (
        trainer.build_optimizer,
        lambda: options.build_optimizer(emulator, model, spec),
        lambda: engine_config(config, spec, [4]),
    ):
        with pytest.raises(SetupError, match="cannot build the optimizer 'new', only sgd"):
            build()


def test_a_refused_plugin_leaves_no_optimizer_behind(tmp_path, monkeypatch):
    source = (EXAMPLE / "truestep_rmsprop" / "plugin.py").read_text()
    (tmp_path / "misspelt.py").write_text(source.replace('= ("rmsprop",', '= ("rmsprob",'))
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry(["misspelt"])
    assert "unknown feature 'rmsprob' (did you mean 'rmsprop'?)" in registry.refused[0]
    assert (optimizers.added(), "rmsprop" in registry.features) == ((), False)


def test_the_examples_rule_is_torchs(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    assert Registry(["truestep_rmsprop.plugin"]).refused == []
    spec = RunSpec(optimizer="rmsprop")
    ours, cpu = trained(spec)
    settings = {"alpha": spec.betas[1], "eps": spec.eps, "weight_decay": spec.weight_decay}
    theirs, state = trained_by_torch(torch.optim.RMSprop, lr=spec.rate, **settings)
    pairs = (ours, cpu.state["square_avg"]["w"]), (theirs, state["square_avg"])
    torch.testing.assert_close(*pairs, rtol=1e-12, atol=0)


WRONG_PLUGIN = """
from truestep import Config, Target, hookimpl
from truestep_rmsprop.plugin import FEATURES, truestep_checks, truestep_optimizers

@hookimpl
def truestep_targets():
    configs = [Config(name, "", FEATURES) for name in ("centered", "alpha")]
    return [Target("wrong", "", "wrong_trainer:Wrong", (*configs, Config("without")))]
"""
WRONG_TRAINER = """
from truestep_rmsprop.trainer import RmspropTrainer

class Wrong(RmspropTrainer):
    def build_optimizer(self):
        optimizer, is_centered = super().build_optimizer(), self.context.config == "centered"
        for group in optimizer.param_groups:
            group.update({"centered": True} if is_centered else {"alpha": 0.99})
        return optimizer
"""


@pytest.mark.slow
def test_a_plugins_optimizer_passes_when_right_and_fails_when_wrong(tmp_path):
    (tmp_path / "wrong_plugin.py").write_text(WRONG_PLUGIN)
    (tmp_path / "wrong_trainer.py").write_text(WRONG_TRAINER)
    plugins = [f"--truestep-plugin={name}" for name in ("truestep_rmsprop.plugin", "wrong_plugin")]
    chosen = ["--target=rmsprop", "--target=wrong", "-k", "test_rmsprop"]
    run = run_suites(tmp_path, *plugins, *chosen, env=environment(EXAMPLE, tmp_path))
    assert run.case("[rmsprop:eager-gpt-fp32-rmsprop")["outcome"] == "passed", run.output
    centered, alpha, without = (run.case(f"[wrong:{n}-") for n in ("centered", "alpha", "without"))
    assert (centered["outcome"], alpha["outcome"]) == ("failed", "failed")
    assert {finding["stage"] for finding in centered["findings"]} == {"update"}
    assert "optimizer" in {finding["stage"] for finding in alpha["findings"]}
    assert "the updates fit 0.99 for the beta2, not 0.97" in alpha["reason"]
    assert without["outcome"] == "unsupported"
    assert "does not offer rmsprop" in without["reason"]
