"""Operators go through a compiler many at a time, and the one at fault is named."""

import dataclasses
import runpy
import sys
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from in_process import Bench
from torch._dynamo.backends.common import aot_autograd

from truestep import Numerics, RunSpec, Unsupported
from truestep.capture.tape.arguments import encode_argument, tensors_in
from truestep.engine.checks.kernels.built import judge_built
from truestep.engine.checks.kernels.built_script import repeat_built
from truestep.engine.readers.snapshots import call_logs
from truestep.protocol.builds import Build, Built, ChooseCalls, Chosen
from truestep.runs.judging.operators.builds import Builder, spec_and_workload
from truestep.worker.builds.build import build
from truestep.worker.builds.choice import choose_calls
from truestep.workloads.kernels.examples import Example, Examples, Operand, write_examples
from truestep_ipu.plugin import IPU
from truestep_torch.plugin import CPU
from truestep_torch.trainer import TorchTrainer

aten = torch.ops.aten
LOWERINGS = {}
"""What the backend below puts in place of an operator."""


@torch._dynamo.register_backend
def lowering_backend(module, inputs):
    def lower(part, _):
        for node in part.graph.nodes:
            if node.target in LOWERINGS:
                node.target = LOWERINGS[node.target](node)
        part.recompile()
        return make_boxed_func(part.forward)

    return aot_autograd(fw_compiler=lower, bw_compiler=lower)(module, inputs)


def example(operator, *args, **changes):
    tensors = tensors_in(args)
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    operands = (
        Operand(t, tuple(t.shape), is_differentiable=t.is_floating_point()) for t in tensors
    )
    encoded = encode_argument(args, lambda tensor: places[id(tensor)])
    return Example(str(operator), encoded, {}, tuple(operands), **changes)


def examples():
    x, y = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    return [
        example(aten.cumsum.default, x, 1),
        example(aten.gelu.default, x),
        example(aten.silu.default, x),
        example(aten.silu.default, x, dtype="bfloat16"),
        example(aten._softmax.default, x, 1, False),
        example(aten.sin.default, x),
        example(aten.cos.default, x),
        example(aten.mul.Tensor, x, y),
        example(aten.add_.Tensor, x, y),
        example(aten.max.dim, x, 0),
        example(aten.index_select.default, x, 1, torch.tensor([3, 3, 0])),
        example(aten.erfinv.default, x.tanh()),
        example(aten.nonzero.default, x),
        example(aten.linalg_qr.default, x),
        example(aten.native_layer_norm.default, x, [7], None, None, 1e-5),
    ]


class Trial:
    """The check's own steps, in this process."""

    def __init__(self, folder, way="compiled", target="torch", fault=None, only="", **settings):
        self.folder, self.way, self.bench = folder, way, Bench(folder)
        self.target, self.fault, self.builds = target, fault, 0
        self.shows_gradients = settings.get("shows_gradients", True)
        chosen = [own for own in examples() if own.name[5:] in only.split() or not only]
        write_examples(folder / "examples.json", Examples(chosen, {}))
        types = settings.get("types", ("float32",))
        request = ChooseCalls(folder / "examples.json", folder, types, 2, len(types) > 1)
        choice = choose_calls(self.bench.rank, request)
        builder = Builder(self.build, 8)
        builder.take(choice.calls)
        self.left_out = {row.operator: row for row in (*choice.left_out, *builder.left_out)}
        self.logs = call_logs(file.with_suffix("") for file in folder.glob("calls*.json"))
        self.verdict = judge_built(self.logs, 1, Numerics(tanh_gelu=target == "ipu"), way)
        self.wrong = {finding.tensor: finding for finding in self.verdict.findings}

    def build(self, calls):
        spec, workload = spec_and_workload(
            RunSpec("probe"), self.folder, calls, self.way, self.shows_gradients
        )
        trainer, config, options = {
            "torch": (CPU.trainer, "compile", {"compiler": "lowering_backend"}),
            "ipu": (IPU.trainer, "single", {"backend": "emulator", "ipus": "2"}),
            "partly": (f"{__name__}:PartlyCompiled", "eager", {}),
        }[self.target]
        job = dataclasses.replace(
            self.bench.job(spec, self.fault, trainer, workload),
            config=config,
            options=options,
            features=("gradients",) * self.shows_gradients,
        )
        self.builds += 1
        log = self.folder / f"calls{self.builds}"
        return build(self.bench.rank, job, Build(self.folder, log, self.way))

    def repeats(self, operator):
        """Whether the operator's script finds it wrong."""
        finding = self.wrong[operator]
        text, data = repeat_built(self.logs[finding.call.partition("#")[0]], finding, "data.pt")
        torch.save(data, self.folder / "data.pt")
        (script := self.folder / "repeat.py").write_text(text)
        unchanged = mock.patch.multiple(sys, argv=[str(script)], path=list(sys.path))
        with unchanged, pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script))
        return {0: False, 1: True}[ended.value.code]


@pytest.fixture(autouse=True)
def healthy_backend():
    yield
    LOWERINGS.clear()
    torch._dynamo.reset()


@pytest.mark.parametrize("shows_gradients", [True, False])
def test_a_healthy_compiler_passes_in_one_build(tmp_path, shows_gradients):
    trial = Trial(tmp_path, shows_gradients=shows_gradients, types=("float32", "bfloat16"))
    assert (trial.builds, trial.wrong) == (1, {})
    rows = {(row.operator, row.dtype, row.way, row.status) for row in trial.verdict.tried}
    assert ("aten.silu_backward", "bfloat16", "compiled", "right") in rows
    assert {"aten.add_", "aten.max", "aten.index_select"} <= trial.verdict.operators.keys()
    assert trial.left_out["aten.nonzero"].status == "not_judged"


def test_each_wrong_operator_is_named_with_a_script_that_repeats_it(tmp_path):
    LOWERINGS[aten.cumsum.default] = lambda node: lambda x, dim: x.cumsum(dim) - x
    LOWERINGS[aten.silu_backward.default] = lambda node: lambda grad, x: grad * x.sigmoid()
    LOWERINGS[aten.gelu.default] = lambda node: lambda x: aten.gelu(x, approximate="tanh")
    trial = Trial(tmp_path)
    assert trial.wrong.keys() == {"aten.cumsum", "aten.silu_backward", "aten.gelu"}
    assert {finding.stage for finding in trial.wrong.values()} == {"operator"}
    assert "approximate='tanh'" in trial.wrong["aten.gelu"].hint
    detail = trial.wrong["aten.silu_backward"].detail
    assert "backward pass of aten.silu, called on (float32[5, 7]" in detail
    assert "the gradient of its input 0 is wrong" in detail
    assert [trial.repeats(name) for name in ("aten.cumsum", "aten.silu_backward")] == [True] * 2
    LOWERINGS.clear()
    assert [trial.repeats(name) for name in ("aten.cumsum", "aten.silu_backward")] == [False] * 2


@pytest.mark.parametrize(("operator", "spoilt"), [("cos.default", "sin"), ("mul.Tensor", "cos")])
def test_an_operator_that_rests_on_a_wrong_one_is_not_blamed(tmp_path, operator, spoilt):
    name, overload = operator.split(".")
    real = getattr(getattr(aten, name), overload)
    LOWERINGS[real] = lambda node: lambda *args: real(*args) * 1.01
    trial = Trial(tmp_path, only="sin cos mul")
    assert trial.wrong.keys() == {f"aten.{name}"}
    assert f"rests on aten.{name}" in trial.verdict.operators_not_judged[f"aten.{spoilt}"]


@pytest.mark.parametrize(("way", "wrong"), [("compiled", []), ("symbolic", ["aten._softmax"])])
def test_a_fault_that_needs_symbolic_sizes(tmp_path, way, wrong):
    def lowering(node):
        is_symbolic = all(isinstance(size, torch.SymInt) for size in node.meta["val"].shape)
        return (lambda x, dim, _: x.softmax(dim) * 1.01) if is_symbolic else node.target

    LOWERINGS[aten._softmax.default] = lowering
    trial = Trial(tmp_path, way, only="_softmax index_select")
    assert list(trial.wrong) == wrong
    assert {row.way for row in trial.verdict.tried} == {way}
    assert all(map(trial.repeats, wrong))


@pytest.mark.parametrize(("factor", "wrong"), [(-1, []), (-1.01, ["aten.linalg_qr"])])
def test_a_factorisation_may_choose_its_signs(tmp_path, factor, wrong):
    def with_other_signs(x, *mode):
        q, r = torch.linalg.qr(x)
        return -q, r * factor

    LOWERINGS[aten.linalg_qr.default] = lambda node: with_other_signs
    trial = Trial(tmp_path, only="linalg_qr")
    assert (list(trial.wrong), trial.verdict.operators) == (wrong, {"aten.linalg_qr": 1})
    assert all(map(trial.repeats, wrong))
    LOWERINGS.clear()
    assert not any(map(trial.repeats, wrong))


def test_no_gradient_is_sent_into_a_result_that_torch_does_not_differentiate(tmp_path):
    (log,) = Trial(tmp_path, only="native_layer_norm").logs.values()
    forward, backward = log.samples.calls
    assert all(forward.outputs)
    assert [bool(incoming) for incoming in backward.args[0]] == [True, False, False]


def test_an_error_that_names_no_operator_costs_that_operator_alone(tmp_path):
    def refuse(node):
        raise RuntimeError("no pattern matches. Sorry")

    LOWERINGS[aten.erfinv.default] = refuse
    trial = Trial(tmp_path, only="erfinv sin gelu")
    (row,) = trial.left_out.values()
    assert (row.operator, row.status) == ("aten.erfinv", "refused")
    assert row.reason == "the compiler refused it (RuntimeError: no pattern matches)"
    assert {"aten.sin", "aten.gelu"} <= trial.verdict.operators.keys()


class PartlyCompiled(TorchTrainer):
    """A plugin whose own torch.compile breaks the graph at one operator."""

    def forward(self, inputs):
        for call in self.model.calls:
            if call.operator is aten.sin.default:
                call.operator = torch._dynamo.disable(torch.sin)
        return torch.compile(self.model, backend="eager", dynamic=False)(inputs)


def test_a_call_that_runs_eagerly_does_not_count_as_compiled(tmp_path):
    trial = Trial(tmp_path, target="partly", only="sin cos")
    assert "left it to run eagerly" in trial.left_out["aten.sin"].reason
    assert trial.verdict.operators.keys() == {"aten.cos"}


@pytest.mark.parametrize(
    ("fault", "operator"), [("lowered_cumsum", "aten.cumsum"), ("fused_silu", "aten.silu_backward")]
)
def test_the_ipu_lists_what_it_lacks_and_names_a_planted_fault(tmp_path, fault, operator):
    trial = Trial(tmp_path, target="ipu", fault=fault)
    assert (trial.builds, list(trial.wrong)) == (2, [operator])
    assert trial.left_out["aten.erfinv"].status == "refused"
    assert not trial.repeats(operator)  # the fault is in the selftest, and not in the emulator


def calls_of(count):
    return [Chosen(n, f"aten.op{n // 2}", "float32", (), False) for n in range(count)]


def test_a_crash_that_names_its_call_needs_no_search():
    built = []

    def crashes(calls):
        built.append([call.number for call in calls])
        text = 'was killed by SIGSEGV\n  File "<call_5>", line 2 in call_5'
        return Built(text.partition("\n")[0], text) if 5 in built[-1] else Built()

    builder = Builder(crashes, 0)
    builder.take(calls_of(8))
    assert built[1:] == [[0, 1, 2, 3, 4, 6, 7]]
    assert [(row.operator, row.status) for row in builder.left_out] == [("aten.op2", "refused")]


def test_a_refused_call_leaves_the_other_calls_of_its_operator():
    built = []

    def refuses(calls):
        is_refused = any(call.number == 2 for call in calls)
        built.extend(call.number for call in calls if not is_refused)
        return Built("no such argument" * is_refused)

    Builder(refuses, 8).take(calls_of(8))
    assert sorted(built) == [0, 1, 3, 4, 5, 6, 7]


def test_splitting_is_bounded_and_what_it_leaves_is_listed():
    built = []
    builder = Builder(lambda calls: built.append(calls) or Built("hung" * bool(calls)), 3)
    builder.take(calls_of(128))
    assert len(built) == 8
    assert [row.status for row in builder.left_out] == ["not_judged"] * 128


def test_a_stack_that_builds_nothing_is_unsupported_at_once():
    with pytest.raises(Unsupported, match=r"cannot train the model that carries the calls \(no\)"):
        Builder(lambda calls: Built("no"), 3).take(calls_of(8))
