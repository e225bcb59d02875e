"""A compiled step's fault is placed, or laid to the recompile, by building the step again."""

import pytest
import torch
from driving import ROOT, run_suites
from in_process import Bench

from truestep import RunSpec
from truestep.findings import imitated
from truestep.frontends.selftest.planted import with_fault
from truestep.protocol.requests import Attribute, Compare, Diagnose, FindModule
from truestep.results.storage.known import read_known_failures
from truestep.runs.judging.judge import Judge, Mismatch, comparison
from truestep.worker import reference
from truestep_torch import plugin
from truestep_torch.trainer import TorchTrainer

HANDLERS = {Compare: reference.compare, Diagnose: reference.diagnose}
HANDLERS |= {Attribute: reference.attribute, FindModule: reference.find_module}
PLAIN, RAGGED = RunSpec("gpt", accumulation=2), RunSpec("gpt_ragged")
OF_TORCH = read_known_failures(ROOT / "plugins/truestep_torch/known_failures.toml")
COMPILER = """
import os, torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten


def build(module, inputs):
    for node in module.graph.nodes:
        if node.target is aten.tanh.default and len(node.args[0].users) == 1:
            node.target = aten.hardtanh.default if os.environ["FAULT"] == "fusion" else node.target
        if node.target is aten.relu.default and os.environ["FAULT"] == "symbolic":
            is_symbolic = any(isinstance(size, torch.SymInt) for size in node.meta["val"].shape)
            node.target = aten.abs.default if is_symbolic else node.target
    module.recompile()
    return make_boxed_func(module.forward)


backend = aot_autograd(fw_compiler=build, keep_inference_input_mutations=True)
torch._dynamo.register_backend(backend, "theirs")
"""
WORKLOAD = """
import torch


def ragged():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    batches = [torch.randn(12, length, 4) for length in (3, 5, 7)]
    return model, batches, lambda model, rows: model(rows).square().mean()
"""


class WrongAfterTheHead(TorchTrainer):
    def __init__(self, model, spec, context):
        score = model.score
        model.score = lambda output, inputs: score(output.clamp(max=1), inputs)
        super().__init__(model, spec, context)


class WrongInEvaluation(TorchTrainer):
    def __init__(self, model, spec, context):
        layer, right = model.blocks[1].down, model.blocks[1].down.forward
        layer.forward = lambda hidden: right(hidden) * (1 if layer.training else 1.5)
        super().__init__(model, spec, context)


class WrongOnce(TorchTrainer):
    """In the second step of the first run alone."""

    steps = 0

    def forward(self, inputs):
        WrongOnce.steps += 1
        return super().forward(inputs) * (1.5 if WrongOnce.steps == 2 else 1)


class FirstCallDivided(TorchTrainer):
    factors = (0.5, 0.5, 1, 1)

    def accumulate(self, micro_batches):
        losses = [self.forward(inputs) / 4 for inputs in micro_batches]
        sum(loss * factor for loss, factor in zip(losses, self.factors)).backward()
        return float(sum(losses).detach())


class OtherwiseDivided(FirstCallDivided):
    factors = (1, 1, 0.5, 0.5)


class MirroredPooling(TorchTrainer):
    def __init__(self, model, spec, context):
        def mirror(layer, inputs, output):
            output.register_hook(lambda gradient: gradient.flip(-1))

        model.stem.register_forward_hook(mirror)
        super().__init__(model, spec, context)


class InductorsPooling(TorchTrainer):
    def step(self, batch):
        from truestep_torch.imitations import _WholeWindows

        with _WholeWindows():
            return super().step(batch)


class BothPoolings(MirroredPooling, InductorsPooling):
    pass


Fused, NormEps = with_fault(TorchTrainer, "wrong_fusion"), with_fault(TorchTrainer, "norm_eps")
Stale, Late = with_fault(TorchTrainer, "stale_recompile"), with_fault(TorchTrainer, "late_halving")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(imitated, "_known", {each.name: each for each in imitated.BUILT_IN})
    threads = torch.get_num_threads()
    yield Bench(tmp_path)
    torch.set_num_threads(threads)


def judged(bench, spec, trainer, check="gradients", known=(), **plan):
    """As on a target that compiles, which shows neither its modules' outputs nor its calls."""

    def record(spec, plan):
        return bench.train(spec, trainer=f"{__name__}:{trainer}", **vars(plan))

    trace = bench.train(spec, trainer=f"{__name__}:{trainer}", **{"steps": 1, **plan})
    judge = Judge(lambda request: HANDLERS[type(request)](bench.rank, request), "here", known)
    try:
        nothing = lambda _: None  # noqa: E731
        judge.compare("", comparison(check, trace), trace, nothing, nothing, record)
    except Mismatch:
        assert not judge.broken_rules
    return judge


@pytest.mark.parametrize(
    ("trainer", "spec", "cause", "module"),
    [
        ("NormEps", PLAIN.replace(recompute=True), "forward_in_module", "blocks.0.mlp_norm"),
        ("Fused", PLAIN, "fused_wrongly", "blocks.0.up"),
        ("WrongAfterTheHead", PLAIN, "forward_after_modules", ""),
    ],
)
def test_a_wrong_forward_pass_is_placed(bench, trainer, spec, cause, module):
    first = judged(bench, spec, trainer).unexpected[0]
    assert (first.cause, first.module) == (cause, module)


def test_a_wrong_evaluation_is_placed(bench):
    (found,) = judged(bench, PLAIN, "WrongInEvaluation", "evaluations", evaluate=(1,)).unexpected
    assert (found.cause, found.module) == ("forward_in_module", "blocks.1.down")


def test_taps_leave_a_healthy_run_as_it_is(bench):
    trace = bench.train(RunSpec("awkward", accumulation=2), steps=1, taps=())
    assert not bench.compare("gradients", trace).findings


@pytest.mark.parametrize(
    ("trainer", "blamed"), [("Stale", True), ("Late", False), ("WrongOnce", False)]
)
def test_the_recompile_is_blamed_only_for_what_another_shape_brings(bench, trainer, blamed):
    first = judged(bench, RAGGED, trainer, steps=3).unexpected[0]
    assert (first.cause == "recompiled") == blamed


def test_gelu_in_its_tanh_form_is_named(bench):
    why = bench.diagnose("gradients", bench.train(RunSpec("bert"), "tanh_gelu", steps=1)).cause
    assert (why.id, "in both passes" in why.text) == ("tanh_gelu", True)


@pytest.mark.parametrize(
    ("trainer", "spec", "script", "is_excused"),
    [
        ("InductorsPooling", RunSpec("kernel_edges"), "pooling_edge", True),
        ("MirroredPooling", RunSpec("kernel_edges"), "pooling_edge", False),
        ("BothPoolings", RunSpec("kernel_edges"), "pooling_edge", False),
        ("FirstCallDivided", RunSpec("gpt", accumulation=4), "divides_again", True),
        ("OtherwiseDivided", RunSpec("gpt", accumulation=4), "divides_again", False),
    ],
)
def test_a_known_failure_excuses_no_other_fault_in_its_place(
    bench, trainer, spec, script, is_excused
):
    imitated.add(*plugin.truestep_imitations())
    judge = judged(bench, spec, trainer, known=[e for e in OF_TORCH if script in e.script])
    assert (not judge.unexpected, bool(judge.verdict.findings)) == (is_excused, True)


def test_no_bundled_known_failure_goes_by_a_place_alone():
    files = ROOT.glob("[ep]*/**/known_failures.toml")
    causes = {entry.cause for file in files for entry in read_known_failures(file)}
    places = {"backward_after_layer", "one_module", "forward_in_module", "fused_wrongly"}
    assert "divided_by_whole_window" in causes
    assert not causes & places


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        pytest.param("fusion", "fused_wrongly", "output of 2 (Linear)", marks=pytest.mark.slow),
        pytest.param("symbolic", "recompiled", "at step 2", marks=pytest.mark.slow),
        pytest.param("", None, "1 passed", marks=pytest.mark.verify),
    ],
)
def test_a_compiler_on_a_users_ragged_batches(tmp_path, monkeypatch, fault, cause, words):
    monkeypatch.setenv("FAULT", fault)
    (tmp_path / "theirs.py").write_text(COMPILER)
    (tmp_path / "own.py").write_text(WORKLOAD)
    options = ("--target-option=compiler=theirs", "--target-option=import=theirs.py")
    chosen = ("--workload=own.py:ragged", "-k", "test_gradients and fp32-sgd")
    run = run_suites(tmp_path, "--target=cpu:compile", *options, *chosen)
    assert (run.case("test_gradients").get("cause") or None) == cause, run.output
    assert words in run.output


@pytest.mark.verify
def test_a_stack_with_one_shape_to_a_build_gets_a_run_for_each(tmp_path):
    (tmp_path / "own.py").write_text(WORKLOAD)
    chosen = ("--workload=own.py:ragged", "-k", "test_gradients and fp32-sgd")
    run = run_suites(tmp_path, "--target=ipu:single", *chosen)
    assert run.case("test_gradients")["outcome"] == "passed", run.output
    assert "each of the 3 shapes of ragged was judged in a run of its own" in run.output
    assert "3 builds" in run.output
