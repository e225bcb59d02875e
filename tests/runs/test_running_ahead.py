"""The target makes later cases' runs while the reference judges, and no verdict changes for it."""

import pytest
from driving import run_suites

PLUGIN = """
from truestep import Config, Target, hookimpl

@hookimpl
def truestep_targets():
    config = Config("default", from_stack=("gradients",))
    return [Target("noted", "notes each run", "noted_trainer:Noted", (config,))]
"""
TRAINER = """
import dataclasses, os, pathlib, time
import truestep
from testbed.faults import Faulty
from truestep.findings import Verdict

LOG = pathlib.Path({log!r})

class Noted(Faulty):
    def __init__(self, model, spec, context):
        super().__init__(model, spec, dataclasses.replace(context, config="none"))
        with LOG.open("a") as log:
            print(f"run{{spec.seed}}", file=log)
        if spec.seed == 2:
            os._exit(9)
        if spec.seed == 4:
            raise truestep.Unsupported("not this one")

def slowly(cpu):
    "It takes until the target has begun the next run, or else a second."
    began = time.monotonic()
    while "run2" not in LOG.read_text() and time.monotonic() - began < {patience}:
        time.sleep(0.01)
    with LOG.open("a") as log:
        print("judged", file=log)
    return Verdict(judged=1)
"""
CHECKS = """
import pytest
from truestep import RunSpec
from truestep.testing import assert_gradients_match, cases

@pytest.mark.{marker}
@cases(lambda scope: [RunSpec("gpt", seed=1)])
def test_first(device, spec):
    device.judge("", "noted_trainer:slowly", device.train(spec, steps=1))

@pytest.mark.{marker}
@pytest.mark.parametrize("seed", [None])
@cases(lambda scope: [RunSpec("gpt")])
def test_with_a_fixture_of_its_own(device, spec, seed):
    assert seed is None
"""
LATER = """
@pytest.mark.{marker}
@cases(lambda scope: [RunSpec("gpt")])
def test_seed_{seed}(device, spec):
    assert_gradients_match(device.train(spec.replace(seed={seed}), steps=1))
"""


@pytest.mark.parametrize("is_early", [True, False])
def test_each_case_gets_its_own_outcome_whenever_its_run_is_made(tmp_path, is_early):
    log, marker = tmp_path / "log", "truestep_rehearsed" if is_early else "filterwarnings"
    (tmp_path / "noted.py").write_text(PLUGIN)
    trainer = TRAINER.format(log=str(log), patience=60 if is_early else 1)
    (tmp_path / "noted_trainer.py").write_text(trainer)
    later = "".join(LATER.format(marker=marker, seed=seed) for seed in (2, 3, 4, 5))
    (checks := tmp_path / "test_checks.py").write_text(CHECKS.format(marker=marker) + later)
    run = run_suites(tmp_path, "--truestep-plugin=noted", "--target=noted", paths=[checks])
    outcomes = [run.case(f"test_seed_{seed}")["outcome"] for seed in (2, 3, 4, 5)]
    assert outcomes == ["error", "passed", "unsupported", "passed"], run.output
    assert run.case("test_first")["outcome"] == "passed"
    notes = log.read_text().split()
    assert (notes.index("run2") < notes.index("judged")) == is_early
    assert [notes.count(f"run{seed}") for seed in (1, 2, 3, 5)] == [1, 1, 1, 1]


def test_a_run_that_was_made_for_the_next_configuration_is_kept_for_it(tmp_path):
    configs = "(config, dataclasses.replace(config, name='second'))"
    (tmp_path / "noted.py").write_text("import dataclasses" + PLUGIN.replace("(config,)", configs))
    trainer = TRAINER.format(log=str(log := tmp_path / "log"), patience=60)
    (tmp_path / "noted_trainer.py").write_text(trainer.replace('"run2"', '"run3"'))
    first = CHECKS.replace("seed=1)]", "seed=1)] * (scope.config.name == 'default')")
    later = LATER.replace('("gpt")]', """("gpt")] * (scope.config.name == "second")""")
    text = (first + later).format(marker="truestep_rehearsed", seed=3)
    (checks := tmp_path / "test_checks.py").write_text(text)
    words = "--truestep-plugin=noted", "--target=noted:default", "--target=noted:second"
    run = run_suites(tmp_path, *words, paths=[checks])
    assert run.case("test_seed_3")["outcome"] == "passed", run.output
    assert [note for note in log.read_text().split() if note != "run0"] == [
        *("run1", "run3", "judged")
    ]
