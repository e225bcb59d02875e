"""The operator check names a wrong kernel, passes a sound one, and says what it left out."""

import re
import runpy
import subprocess
import sys
import zipfile

import pytest
import torch
from driving import ROOT, TESTBED, command, environment, run_suites
from in_process import Bench
from testbed.kernels import KERNELS, wrong_kernels
from torch.utils._python_dispatch import TorchDispatchMode

from truestep import Numerics, RunSpec
from truestep.capture.tape.calls import DEFAULT_BUDGET, CallLog
from truestep.capture.tape.places import ON_THE_TOUR
from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.readers.snapshots import call_logs
from truestep.findings import IN_THE_OPTIMIZER
from truestep.protocol.requests import Logging
from truestep.results.storage.known import read_known_failures
from truestep_torch.trainer import TorchTrainer

DECODER = RunSpec("kernel_decoder", optimizer="adamw")


class Logged(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.log.call(func, args, kwargs)


@pytest.fixture
def judge(tmp_path):
    def judge(work, budget=DEFAULT_BUDGET, **kernels):
        log = CallLog(budget)
        with wrong_kernels(**kernels), Logged(log):
            work()
        log.write(tmp_path / "calls")
        return judge_calls(call_logs([tmp_path / "calls"]), 1)

    torch.manual_seed(0)
    return judge


def logged_step(folder, spec, fault=None, **logging):
    bench = Bench(folder)
    return bench.compare("operators", bench.train(spec, fault, steps=1, calls=Logging(**logging)))


def test_a_sound_step_is_judged_forward_backward_and_in_the_optimizer(tmp_path):
    verdict = logged_step(tmp_path, DECODER, whole=(1,))
    assert (verdict.findings, verdict.operators_not_judged) == ([], {})
    assert {"aten.silu", "aten.silu_backward", "aten.addcdiv_"} <= verdict.operators.keys()


@pytest.mark.parametrize(
    ("fault", "operator", "module", "call"),
    [
        ("rsqrt_estimate", "rsqrt", "blocks.0.attention_norm (RmsNorm)", "float32[2, 131, 1]"),
        ("silu_backward", "silu_backward", "the backward pass of blocks.1 (Block)", "131, 259]"),
        ("strided_write_lost", "addcdiv_", IN_THE_OPTIMIZER, "float32[301, 32] strides (1, 301)"),
    ],
)
def test_a_wrong_call_is_named_with_its_place_and_layout(tmp_path, fault, operator, module, call):
    (finding,) = logged_step(tmp_path, DECODER, fault, whole=(1,)).findings
    assert (finding.operator, finding.module) == (f"aten.{operator}", module)
    assert call in finding.detail


@pytest.mark.slow
def test_the_tour_finds_faults_that_need_rare_arguments_sizes_or_layouts(tmp_path):
    bench = Bench(tmp_path)
    with wrong_kernels(*KERNELS):
        trainer, calls = f"{__name__}:TriesTheModelFirst", Logging(tour=("fp32",))
        trace = bench.train(RunSpec("probe"), trainer=trainer, steps=1, calls=calls)
    named = {finding.operator for finding in bench.compare("operators", trace).findings}
    assert named == {f"aten.{name.partition('.')[0]}" for name in KERNELS}


@pytest.mark.slow
def test_a_refused_operator_gives_its_error_and_drops_no_other(tmp_path):
    def refuse(*_, **__):
        raise NotImplementedError("no kernel yet. Ask again later")

    bench, lacking = (
        Bench(tmp_path),
        ("sort", "cumsum", "abs", "upsample_bicubic2d", "lerp_.Scalar"),
    )
    with wrong_kernels(**dict.fromkeys(lacking, refuse)):
        trace = bench.train(RunSpec("probe"), steps=1, calls=Logging(tour=("fp32",)))
    verdict = bench.compare("operators", trace)
    reasons = {verdict.operators_not_judged[f"aten.{name.partition('.')[0]}"] for name in lacking}
    assert (reasons, verdict.findings) == ({"the device refused it (no kernel yet)"}, [])
    assert [part for part in verdict.operators_not_judged.items() if "tour" in part[0]] == []
    after_them = "topk bincount amin log2 index_add_ upsample_bicubic2d_backward"
    assert {f"aten.{name}" for name in after_them.split()} <= verdict.operators.keys()


class TriesTheModelFirst(TorchTrainer):
    def __init__(self, model, spec, context):
        model(context.example.micro_batches()[0])
        super().__init__(model, spec, context)


@pytest.mark.parametrize("factor", [1, 1.005, 0.995])
def test_half_a_percent_in_bf16_is_seen_though_it_is_below_one_rounding(judge, factor):
    x, y = (torch.randn(64, 64).bfloat16() for _ in range(2))
    verdict = judge(
        lambda: (x @ y, x.tanh()),
        mm=lambda real, x, y: (real(x.float(), y.float()) * factor).bfloat16(),
        tanh=lambda real, x: (real(x.float()) * factor).bfloat16(),
    )
    fitted = {finding.operator: finding.factor for finding in verdict.findings}
    both = dict.fromkeys(("aten.mm", "aten.tanh"), pytest.approx(factor, abs=1e-3))
    assert fitted == ({} if factor == 1 else both)


@pytest.mark.parametrize("factor", [1, 1.005])
def test_nor_do_a_long_tail_a_kink_or_few_values_hide_half_a_percent(judge, factor):
    def scaled(real, *arguments):
        wide = (own.float() if torch.is_tensor(own) else own for own in arguments)
        return (real(*wide) * factor).bfloat16()

    x, y = (torch.randn(16, 256).bfloat16() for _ in range(2))
    names = ("exp", "_softmax", "hardtanh_backward", "floor")
    verdict = judge(
        lambda: (x.exp(), x.softmax(1), torch.ops.aten.hardtanh_backward(x, y, -1, 1), x.floor()),
        **dict.fromkeys(names, scaled),
    )
    assert [f.operator for f in verdict.findings] == [f"aten.{n}" for n in names if factor > 1]


@pytest.mark.parametrize("tf32", [False, True])
def test_declared_tf32_may_cut_an_operand_that_every_element_shares(tmp_path, tf32):
    def cut(x):
        return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)

    log, column, number = CallLog(), torch.randn(4099, 1), torch.tensor([[1.00097]])
    with wrong_kernels(mm=lambda real, x, y: real(cut(x), cut(y))):
        log.call(torch.ops.aten.mm.default, (column, number))
    log.write(tmp_path / "calls")
    assert (
        bool(judge_calls(call_logs([tmp_path / "calls"]), 1, Numerics(tf32=tf32)).findings) != tf32
    )


def test_a_scalar_may_be_rounded_to_the_tensors_type(judge):
    x, scale = -torch.rand(8192).bfloat16(), 1.0038  # bf16 makes 1 of it
    kernels = {"leaky_relu": lambda real, x, slope: real(x, float(torch.tensor(slope).bfloat16()))}
    assert not judge(lambda: torch.nn.functional.leaky_relu(x, scale), **kernels).findings
    kernels = {"leaky_relu": lambda real, x, slope: real(x, slope * 1.01)}
    assert judge(lambda: torch.nn.functional.leaky_relu(x, scale), **kernels).findings


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_large_call_is_sampled_with_its_last_column(judge, tmp_path, is_wrong):
    def product(real, x, y):
        result = real(x, y)
        result[:, -1] *= 1 + is_wrong
        return result

    x, y = torch.randn(700, 64), torch.randn(64, 900)
    verdict = judge(lambda: x @ y, budget=1 << 20, mm=product)
    assert verdict.operators == {"aten.mm": 1}
    assert (tmp_path / "calls.safetensors").stat().st_size < 1 << 17
    assert "large operator calls were judged on a sample of their rows" in verdict.notes
    assert ["all in [:, 899]" in f.detail for f in verdict.findings] == [True] * is_wrong


def test_a_kernel_that_changes_what_it_should_only_read(judge):
    x = torch.randn(9)
    (finding,) = judge(x.tanh, tanh=lambda real, x: (real(x), x.zero_())[0]).findings
    assert "`self` is changed" in finding.detail


@pytest.mark.parametrize(("place", "is_right"), [(1, True), (3, True), (2, False)])
def test_of_tied_elements_any_may_be_chosen(judge, place, is_right):
    x = torch.tensor([0.0, 5, 4, 5])
    verdict = judge(x.argmax, argmax=lambda real, *_: torch.tensor(place))
    assert (verdict.judged, not verdict.findings) == (1, is_right)


def test_the_documented_known_failure_excuses_one_operator(judge, tmp_path):
    page = (ROOT / "docs" / "operators.md").read_text()
    (file := tmp_path / "known.toml").write_text(page.partition("```toml")[2].partition("```")[0])
    (entry,) = read_known_failures(file)
    x, rough = torch.rand(99), lambda real, x: real(x).half().float()
    findings = judge(lambda: (x.rsqrt(), x.tanh()), rsqrt=rough, tanh=rough).findings
    assert [entry.expects(finding) for finding in findings] == [True, False]


@pytest.mark.parametrize("script", ["torch_fused_sgd_16_bits", "torch_layer_norm_16_bits"])
def test_the_faults_that_the_tour_keeps_clear_of_are_still_in_torch(script, capsys):
    runpy.run_path(f"{ROOT}/examples/faults/{script}.py")
    assert capsys.readouterr().out.startswith("FAULT")


@pytest.mark.parametrize("where", [ON_THE_TOUR + "tanh", "block (Block)"])
def test_a_fault_of_torch_itself_fails_a_real_step_and_not_the_tour(tmp_path, where):
    log, x = CallLog(where=lambda: where), torch.randn(9).bfloat16()
    with wrong_kernels(tanh=lambda real, x: real(x) * (2 if x.dtype == torch.bfloat16 else 1)):
        log.call(torch.ops.aten.tanh.default, (x,))
        log.write(tmp_path / "calls")
        verdict = judge_calls(call_logs([tmp_path / "calls"]), 1)
    is_told = "own CPU kernel" in verdict.operators_not_judged.get("aten.tanh", "")
    assert (is_told, not verdict.findings) == (where.startswith(ON_THE_TOUR),) * 2


def test_what_cannot_be_judged_has_its_reason(judge):
    verdict = judge(lambda: torch.ops.prims.neg(torch.rand(3)))
    assert verdict.operators_not_judged == {
        "aten.rand": "it draws random numbers",
        "prims.neg": "it is not one of torch's operators, and has no formula",
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    targets = ("faulty:wrong_kernels", "cpu:compile", "appliance:healthy")
    chosen = "(test_operators[ or test_gradients[faulty) and (awkward or compile)"
    folder = tmp_path_factory.mktemp("operators")
    words = (*TESTBED, *(f"--target={target}" for target in targets), "-k", chosen)
    return folder, run_suites(folder, *words)


@pytest.mark.slow
def test_a_run_says_which_operators_it_judged_and_where_it_could_not(run):
    _, done = run
    assert re.search(r"operators on appliance: [\d,]+ calls of \d+ were judged", done.output)
    assert done.case("[appliance")["operators"]["aten.native_batch_norm_backward"] >= 1
    compiled = done.case("[cpu:compile")
    assert (compiled["outcome"], "it compiles" in compiled["reason"]) == ("unsupported", True)


@pytest.mark.slow
def test_a_wrong_kernel_can_be_known(tmp_path):
    (tmp_path / "known.toml").write_text(
        '[[failure]]\ntarget = "faulty"\ncases = "*"\nstage = "gradient"\ncause = "wrong_kernel"\n'
        'versions = { torch = ">=2" }\nreason = "silu"\n'
    )
    words = (*TESTBED, "--target=faulty:wrong_kernels", "--known-failures=known.toml")
    done = run_suites(tmp_path, *words, "-k", "test_gradients and awkward-fp32")
    assert set(done.verdicts.values()) == {"known"}, done.output


@pytest.mark.slow
def test_a_failed_gradient_names_the_kernel_and_its_bundle_repeats_the_call(run, tmp_path):
    folder, done = run
    case = done.case("test_gradients[faulty")
    assert case["cause"] == "wrong_kernel"
    assert "aten.silu_backward is wrong in the backward pass of blocks.1" in case["reason"]
    again = command(folder, "truestep", "judge", case["bundle"])
    assert (again.status, case["reason"] in again.output) == (1, True), again.output

    with zipfile.ZipFile(folder / case["bundle"]) as archive:
        archive.extractall(tmp_path)
    (script,) = tmp_path.glob("*/repeat_silu_backward.py")
    assert "truestep" not in script.read_text()
    (tmp_path / "device.py").write_text(
        "import torch\n"
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('silu_backward', lambda g, x: g * x.sigmoid(), 'CPU')\n"
    )
    for modules, status in ([], 0), (["device"], 1):
        words, env = [sys.executable, script, *modules], environment(tmp_path, cold=True)
        repeated = subprocess.run(words, env=env, capture_output=True, text=True)
        assert (repeated.returncode, "off by" in repeated.stdout) == (status, True), repeated.stderr
