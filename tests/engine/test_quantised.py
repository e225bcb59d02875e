"""Training in fp8 and int8, with torchao's recipes: healthy ones pass, and faults are named."""

import contextlib
import functools
from pathlib import Path

import pytest
import quantising
import torch
from in_process import Bench
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from watching import watch

from truestep import RunSpec
from truestep.capture.pieces.context import Host
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.patches import following
from truestep.capture.pieces.piece import Place
from truestep.capture.tape.calls import CallLog
from truestep.engine.checks.backward.judge import PieceJudge
from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.checks.kernels.quantised import wrong_cast
from truestep.engine.measure.formats import rounded_to
from truestep.engine.oracles.unquantised import Unquantised
from truestep.engine.readers.snapshots import call_logs
from truestep.errors import Unsupported
from truestep.protocol.requests import Logging

SUPPORT = Path(quantising.__file__).parent
FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


class Logged(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.log = CallLog()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.log.call(func, args, kwargs)


def judged(folder, work, step=2):
    with Logged() as mode:
        work()
    mode.log.write(folder / "calls")
    return judge_calls(call_logs([folder / "calls"]), step)


def stepping(recipe, dtype=torch.float32):
    torch.manual_seed(0)
    model, batches, loss = quantising.workload(recipe)
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), 0.1)
    loss(model, [own.to(dtype) for own in batches[1]])  # a delayed scale needs a history

    def step():
        loss(model, [own.to(dtype) for own in batches[0]]).backward()
        optimizer.step()
        return model

    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", quantising.RECIPES)
def test_a_healthy_recipe_passes_and_is_left_as_it_is(tmp_path, recipe, dtype):
    alone, step, models = stepping(recipe, dtype)(), stepping(recipe, dtype), []
    verdict = judged(tmp_path, lambda: models.append(step()))
    assert verdict.findings == []
    assert any(name.startswith("the cast to") for name in verdict.operators)
    assert "quantisation" not in verdict.operators_not_judged
    assert torch.equal(alone[0].weight.grad, models[0][0].weight.grad)


@pytest.mark.parametrize(
    ("recipe", "fault", "named", "words"),
    [
        ("emulated", "clips_early", "the cast to float8_e4m3fn", "clips at 240"),
        ("emulated", "flushes", "the cast to float8_e4m3fn", "flushes"),
        ("emulated", "cuts_bits", "the cast to float8_e4m3fn", "towards zero"),
        ("emulated", "inverted_scale", "the cast to float8_e4m3fn", "too small"),
        ("rowwise", "stale_scale", "the cast to float8_e4m3fn", "saturate"),
        ("emulated", "gradient_bytes_misread", "the reading of float8_e5m2", "as float8_e4m3fn"),
        ("scaled_mm", "gradient_bytes_misread", "the product of float8_e5m2", "as float8_e4m3fn"),
        ("rowwise", "other_scale_in_the_product", "the product of float8_e4m3fn", "×0.97"),
        ("mx_rceil", "block_scales_shifted", "the reading of float8_e4m3fn", "is not what"),
        ("delayed", "scale_updated_too_soon", "the reading of float8_e4m3fn", "another scale"),
        ("int8", "truncates", "the cast to int8", "towards zero"),
        ("int8", "wraps", "the cast to int8", "overflows"),
        ("int8", "row_scale_forgotten", "the product of int8", "is not what"),
        ("int8", "row_scales_reversed", "the product of int8", "is not what"),
        ("int8_weights", "leans", "the cast to int8", "leans to one side"),
    ],
)
def test_a_fault_of_a_library_is_named(tmp_path, recipe, fault, named, words):
    step = stepping(recipe)
    with getattr(quantising, fault)():
        first = judged(tmp_path, step).findings[0]
    assert (first.tensor, first.cause) == (named, "wrong_quantisation")
    assert words in first.detail


def test_other_uses_of_8_bits_are_left_alone(tmp_path):
    x = torch.randn(64, 64)

    def work():
        (x / x.abs().max() * 7).round().to(torch.int8).float() * x
        (x * 100).to(torch.int8), x.to(torch.float8_e5m2).float() * 3
        scale = x.abs().max() / 100
        for factor in (0.5, x[0]):  # the model's own, before a fixed scale
            (x * factor / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        (((x / scale).round() + 20).to(torch.int8).float() - 20) * scale

    verdict = judged(tmp_path, work)
    assert verdict.findings == []
    assert "no scale" in verdict.operators_not_judged["the scale of a cast to float8_e5m2"]


@pytest.mark.parametrize("dtype", FORMATS)
def test_the_formats_are_known_to_their_last_number(dtype):
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    numbers = numbers[numbers.isfinite()].unique()
    values = torch.cat([numbers.lerp(numbers.roll(1), share)[1:] for share in (0.2, 0.5, 0.8)])
    assert torch.equal(rounded_to(values, dtype), values.to(dtype).double())
    assert wrong_cast(values.to(dtype), values, is_random=False) is None
    below = numbers[:-1].repeat(3).to(dtype)
    assert wrong_cast(below, values, is_random=False)
    assert wrong_cast(below, values, is_random=True) is None


@pytest.mark.parametrize("recipe", ["emulated", "scaled_mm", "fnuz", "mx_floor", "int8"])
def test_without_its_rounding_a_recipe_is_the_plain_model(monkeypatch, recipe):
    monkeypatch.setitem(quantising.RECIPES, "plain", lambda model: None)
    plain = stepping("plain")()[0].weight.grad

    def error(mode):
        step = stepping(recipe)
        with mode:
            return float((step()[0].weight.grad - plain).norm() / plain.norm())

    real = error(contextlib.nullcontext())
    assert error(Unquantised()) < 1e-5 < real
    assert real / 2 < error(Unquantised(1)) < real * 2


def pieces(recipe, *between):
    torch.manual_seed(0)
    model, batches, loss = quantising.workload(recipe, *between)
    judge = PieceJudge(1 << 30, lambda: 1)
    with following(Follower(Host(judge, lambda _: None, Place, 1 << 30, judges_operators=False))):
        loss(model, batches[0]).backward()
    return judge.take()


@pytest.mark.parametrize("recipe", ["emulated", "int8"])
def test_a_watched_backward_pass_may_be_as_noisy_as_its_format(recipe):
    found = pieces(recipe, nn.BatchNorm1d(32))
    assert (found.verdict.findings, found.warnings.findings, found.gaps) == ([], [], {})


def test_a_watched_backward_pass_that_is_wrong_is_named():
    with quantising.gradient_too_large(1.6):
        assert [finding.kind for finding in pieces("int8").verdict.findings] == [
            "not_the_derivative"
        ]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("quantised"))


@functools.cache
def test_weights_in_8_bits_are_refused_with_the_way_to_judge_them(bench):
    with pytest.raises(Unsupported, match="truestep watch"):
        bench.surveyed("quantising", "narrow_weights")


def gradients(bench, name, **settings):
    spec = RunSpec(name, micro_batch=4, **settings)
    trace = bench.train(
        spec, workload=bench.surveyed("quantising", name), steps=1, tape=bool(spec.dropout)
    )
    return bench.compare("gradients", trace)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["emulated", "scaled_mm", "mx_floor", "whole_numbers"])
def test_a_healthy_step_is_that_of_the_unquantised_model(bench, name, precision):
    verdict = gradients(bench, name, precision=precision)
    assert (verdict.findings, verdict.backward_not_judged) == ([], [])
    assert any("also held to the unquantised model" in note for note in verdict.notes)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["clips_early", "gradient_bytes_misread"])
def test_a_fault_that_the_reference_shares_differs_from_the_unquantised_model(bench, fault):
    with getattr(quantising, fault)():
        assert "unlike_unquantised" in {own.kind for own in gradients(bench, "emulated").findings}


@pytest.mark.slow
def test_a_models_own_backward_pass_is_judged_far_below_the_formats_noise(bench):
    with quantising.gradient_too_large(1.01):
        assert {own.kind for own in gradients(bench, "whole_numbers").findings} == {
            "not_the_derivative"
        }


@pytest.mark.slow
def test_a_step_with_dropout_says_what_it_leaves_out(bench):
    verdict = gradients(bench, "with_dropout", dropout=0.1)
    assert verdict.findings == []
    assert any("not held to the unquantised model" in note for note in verdict.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "operator"),
    [
        (None, None),
        ("fp8_flush", "aten._to_copy"),
        ("fp8_bytes_misread", "aten._scaled_mm"),
        ("int8_saturates", "aten._int_mm"),
    ],
)
def test_the_tour_finds_a_wrong_kernel_of_8_bits(bench, fault, operator):
    trace = bench.train(RunSpec("probe"), fault, steps=1, calls=Logging(tour=("fp32",)))
    verdict = bench.compare("operators", trace)
    assert [finding.operator for finding in verdict.findings] == [operator] * bool(fault)


SCRIPT = """
import contextlib, sys, torch
sys.path.insert(0, {support!r})
import quantising
model, batches, loss = quantising.workload({recipe!r})
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with {fault}():
    for batch in batches:
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.verify
@pytest.mark.parametrize(
    ("recipe", "fault", "status", "words"),
    [
        ("scaled_mm", "contextlib.nullcontext", 0, "SOUND"),
        ("int8", "contextlib.nullcontext", 0, "SOUND"),
        ("scaled_mm", "quantising.gradient_bytes_misread", 1, "are read as float8_e4m3fn"),
    ],
)
def test_a_watched_script(tmp_path, recipe, fault, status, words):
    script = SCRIPT.format(support=str(SUPPORT), recipe=recipe, fault=fault)
    (tmp_path / "train.py").write_text(script)
    outcome = watch(tmp_path, "--", "python", "train.py")
    assert (outcome.status, words in outcome.output) == (status, True), outcome.output
