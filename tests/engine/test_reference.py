"""The parts of the reference, against torch and against their definitions."""

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep import Numerics, RunSpec, Verdict
from truestep.engine.measure.arithmetic import round_to_tf32
from truestep.engine.measure.floors import MOST_TWINS, Gauge, settle, spacing, tally
from truestep.engine.oracles.optimizer import CpuOptimizer
from truestep.protocol.tensorfile import TensorFile, write_tensors
from truestep.runs.judging.messages import describe_findings

seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)
ONES = torch.ones(16, dtype=torch.float64)


def gauge(actual, exact=ONES, **more):
    return Gauge.measure("gradient", 1, "w", actual, exact, **more)


@pytest.mark.parametrize("name", ["sgd", "momentum", "adamw"])
def test_the_exact_optimizer_is_torchs(name):
    spec = RunSpec(optimizer=name, schedule="cosine", clip=0.5)
    generator = torch.Generator().manual_seed(0)
    ours = torch.randn(5, 3, dtype=torch.float64, generator=generator)
    theirs = torch.nn.Parameter(ours.clone())
    optimizer = {
        "sgd": torch.optim.SGD([theirs], spec.rate),
        "momentum": torch.optim.SGD([theirs], spec.rate, 0.8, weight_decay=0.05),
        "adamw": torch.optim.AdamW([theirs], spec.rate, spec.betas, spec.eps, 0.05),
    }[name]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, spec.rate_factor)
    exact = CpuOptimizer(spec, Numerics(), {}, is_twin=False)
    for _ in range(5):
        gradient = torch.randn(5, 3, dtype=torch.float64, generator=generator)
        ours = exact.update("w", ours, gradient, exact.clip_factor([gradient]))
        exact.finish_step()
        theirs.grad = gradient
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(ours, theirs.data, rtol=1e-13, atol=0)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    factors = [RunSpec(schedule="cosine").rate_factor(n) for n in (0, 1, 2, 7, 12, 99)]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize(("error", "over"), [(1.2e-4, False), (1.3e-4, True)])
def test_the_least_limit_is_four_times_two_to_the_minus_fifteen(error, over):
    assert gauge(ONES * (1 + error)).over == over


@seeded
@given(st.floats(1e-20, 1e20), st.floats(0.001, 100).filter(lambda f: abs(f - 1) > 0.001))
def test_a_wrong_factor_is_found_at_any_size(size, factor):
    finding = gauge(ONES * size * factor, ONES * size).finding()
    assert finding.factor == pytest.approx(factor)
    assert finding.error == pytest.approx(abs(factor - 1))


def test_a_limit_that_lets_zero_pass_judges_nothing():
    noisy, verdict = gauge(ONES), Verdict()
    noisy.widen(1.5)
    tally(verdict, [noisy, gauge(ONES)])
    assert (verdict.judged, verdict.blind, verdict.findings) == (1, 1, [])


def test_a_twin_that_overflows_widens_nothing():
    wrong = gauge(ONES * 2)
    wrong.widen(float("inf"))
    wrong.widen(float("nan"))
    assert wrong.over


@pytest.mark.parametrize(
    ("error", "smooth", "twins"),
    [(0, True, 0), (1, True, 3), (2e-4, True, MOST_TWINS), (0.01, False, MOST_TWINS)],
)
def test_nudged_twins_run_only_while_they_could_matter(error, smooth, twins):
    assert settle([gauge(ONES * (1 + error))], lambda twin: None, smooth) == twins


@pytest.mark.parametrize(("turned", "twins"), [(0, 8), (1, MOST_TWINS)])
def test_no_kink_is_searched_for_where_every_gradient_has_its_direction(turned, twins):
    one_element = ONES + 0.1 * (torch.arange(ONES.numel()) == 0).view(ONES.shape)
    gauges = [*(gauge(ONES * 1.01) for _ in range(5)), *[gauge(one_element)] * turned]
    assert settle(gauges, lambda twin: None, smooth=False) == twins


@pytest.mark.parametrize(("far_off", "failed_before"), [(2, 0), (0, 2)])
def test_a_tensor_that_is_let_go_does_not_count_as_judged(far_off, failed_before):
    doubtful, verdict = gauge(ONES * (1 + 2e-4)), Verdict()
    gauges = [doubtful, *(gauge(ONES * 2) for _ in range(far_off))]
    assert settle(gauges, lambda twin: None, True, failed_before) <= 3
    tally(verdict, [doubtful])
    assert (verdict.judged, verdict.blind, verdict.closest, verdict.findings) == (0, 1, 0, [])


def test_a_loss_that_is_let_go_is_not_said_to_match():
    loss, verdict = Gauge.measure("forward", 1, "loss", ONES * 1.03, ONES), Verdict()
    gauges = [loss, gauge(ONES * 2), gauge(ONES * 2)]
    settle(gauges, lambda twin: None, smooth=False)
    tally(verdict, gauges)
    message = describe_findings(verdict, "", "cpu", RunSpec())
    assert ("of 2 tensors" in message, "the loss matches" in message) == (True, False)


def test_the_loss_is_still_judged_after_most_gradients_have_failed():
    loss, verdict = Gauge.measure("forward", 2, "loss", ONES * 1.01, ONES), Verdict()
    settle([loss], lambda twin: None, True, failed_before=20)
    tally(verdict, [loss])
    assert [finding.tensor for finding in verdict.findings] == ["loss"]


@seeded
@given(st.floats(-6e4, 6e4), st.sampled_from([torch.float16, torch.bfloat16]))
def test_rounding_moves_a_number_by_at_most_half_its_spacing(value, dtype):
    exact = torch.tensor(value, dtype=torch.float32)
    assert (exact.to(dtype).double() - exact).abs() <= spacing(exact, dtype) / 2


def test_tf32_keeps_ten_bits():
    values = torch.tensor([1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12])
    assert round_to_tf32(values).tolist() == [1 + 2**-10, 1, -1 - 2**-10]


def test_tensor_files_are_safetensors(tmp_path):
    tensors = {
        "a/transposed": torch.arange(6.0).reshape(2, 3).t().bfloat16(),
        "a/scalar": torch.tensor(7),
        "b/empty": torch.zeros(0, 4),
        "b/mask": torch.tensor([True, False, True]),
        "b/expanded": torch.ones(1, requires_grad=True).expand(3),
    }
    write_tensors(tmp_path / "file", tensors)
    ours = TensorFile.open(tmp_path / "file")
    for read in (dict(ours), safetensors.torch.load_file(tmp_path / "file")):
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)
    assert list(ours.section("a")) == ["transposed", "scalar"]
