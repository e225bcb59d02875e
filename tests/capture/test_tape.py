"""The tape and the independent backward: sound models pass, and faults are found and named."""

import json

import pytest
import torch
from driving import ROOT
from in_process import Bench

from truestep import RunSpec, Unsupported
from truestep.capture.tape.arguments import operator_named
from truestep.engine.oracles.model import CpuModel
from truestep.engine.oracles.taped import Oracle
from truestep.results.storage.known import read_known_failures


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def judged(bench, name, tape=False, fault=None, **settings):
    spec = RunSpec(name, micro_batch=8, accumulation=2, **settings)
    trace = bench.train(
        spec, fault, workload=bench.surveyed("tape_models.py", name), steps=2, tape=tape
    )
    return trace, bench.compare("gradients", trace)


SOUND = ["right_function", "right_recompute", "right_reentrant", "scaled_by_an_item"]


@pytest.mark.parametrize("name", [*SOUND, "through_numpy", "float32_only"])
@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["rebuilt", "taped"])
def test_a_sound_backward_passes(bench, name, dropout):
    _, verdict = judged(bench, name, tape=bool(dropout), dropout=dropout)
    assert (verdict.findings, verdict.judged) == ([], 14)
    unjudged = {"through_numpy": "Tanh", "scaled_by_an_item": "Times"}.get(name)
    # The CPU's own pass is judged by calling, and a target's tape can only be replayed.
    assert [note.split()[4] for note in verdict.notes] == [unjudged] * bool(unjudged and dropout)


def test_a_tapes_twins_round_their_sums_anew_where_no_nudge_moves_them(bench, monkeypatch):
    """Or a bias of two elements shows no noise, and a sum in another order is a false alarm."""
    trace, _ = judged(bench, "right_function", tape=True, dropout=0.1)
    monkeypatch.setattr(CpuModel, "nudge", 0.0)
    oracle = Oracle(CpuModel(trace), trace.steps[0])
    first, second = (oracle.outcome(twin).gradients for twin in (0, 1))
    torch.testing.assert_close(first, second)
    assert oracle.is_taped
    assert not all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("name", "function"),
    [("wrong_function", "Cube"), ("straight_through", "Step"), ("reversal", "Reverse")],
)
@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["rebuilt", "taped"])
def test_a_function_that_differs_is_named_and_the_rest_is_judged(bench, name, function, dropout):
    _, verdict = judged(bench, name, tape=bool(dropout), dropout=dropout)
    assert [(f.tensor, f.cause) for f in verdict.findings] == [(function, "own_backward")]
    _, faulty = judged(bench, name, bool(dropout), "one_percent", dropout=dropout)
    assert {function, "stem.weight", "head.weight"} <= {f.tensor for f in faulty.findings}


@pytest.mark.parametrize(("fault", "is_green"), [(None, True), ("one_percent", False)])
def test_the_documented_waiver_excuses_the_function_alone(bench, fault, is_green):
    page = (ROOT / "docs" / "models.md").read_text()
    waiver = page.partition("```toml")[2].partition("```")[0].replace("Round", "Step")
    (file := bench.folder / "known.toml").write_text(waiver)
    (entry,) = read_known_failures(file)
    _, verdict = judged(bench, "straight_through", fault=fault)
    assert [finding.tensor for finding in verdict.findings if entry.expects(finding)] == ["Step"]
    assert all(map(entry.expects, verdict.findings)) == is_green


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wrong_recompute", "recompute_differs"),
        ("wrong_reentrant", "recompute_differs"),
        ("lost_in_recompute", "recompute_loses_gradients"),
    ],
)
def test_a_models_own_faulty_recompute_is_found(bench, name, cause):
    _, verdict = judged(bench, name)
    assert {finding.cause for finding in verdict.findings} == {cause}
    assert "inner.weight" in {finding.tensor for finding in verdict.findings}


@pytest.mark.parametrize("name", ["reversible", "one_key", "masked_row"])
def test_what_transformers_models_do_raises_no_alarm_and_hides_no_fault(bench, name):
    assert judged(bench, name)[1].findings == []
    _, faulty = judged(bench, name, fault="one_percent")
    assert {"stem.weight", "head.weight"} <= {finding.tensor for finding in faulty.findings}


def test_a_stack_that_does_not_run_a_custom_backward_is_told_from_one_that_scales(
    bench, monkeypatch
):
    info, spec = (
        bench.surveyed("tape_models.py", "crossed_near_copies"),
        RunSpec("crossed", accumulation=2),
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd.Function, "apply", classmethod(lambda _, x: x.clone()))
        ignoring = bench.train(spec, workload=info, steps=1)
    assert bench.diagnose("gradients", ignoring).cause.id == "own_backward_not_run"
    summing = bench.train(spec, "summed", workload=info, steps=1)
    assert bench.diagnose("gradients", summing).cause.id == "not_divided_by_micro_batches"


def test_a_difference_that_reaches_no_parameter_is_only_stated(bench):
    _, harmless = judged(bench, "crossed_copies")
    assert harmless.findings == []
    assert "Crossed is not the derivative" in harmless.notes[0]
    assert [f.tensor for f in judged(bench, "crossed_near_copies")[1].findings] == ["Crossed"]


def test_parameters_without_a_gradient_are_named(bench):
    assert (
        bench.surveyed("tape_models.py", "detached").remarks[0].endswith(": stem.weight, stem.bias")
    )
    assert bench.surveyed("tape_models.py", "right_function").remarks == ()


@pytest.mark.parametrize("name", ["noisy", "gradient_penalty"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_draws_are_replayed(bench, name, precision):
    trace, verdict = judged(bench, name, tape=True, precision=precision)
    assert trace.workload.obstacle
    assert (verdict.findings, verdict.judged > 10) == ([], True)
    with pytest.raises(Unsupported, match="leaves no tape"):
        judged(bench, name)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("summed", "not_divided_by_micro_batches"), ("last_only", "accumulation_lost")],
)
def test_a_fault_beneath_dropout_is_caught_and_explained(bench, fault, cause):
    spec = RunSpec("gpt", dropout=0.2, accumulation=3, recompute=True)
    assert bench.compare("gradients", bench.train(spec, steps=1, tape=True)).findings == []
    diagnosis = bench.diagnose("gradients", bench.train(spec, fault, steps=1, tape=True))
    assert (diagnosis.cause.id, diagnosis.broken_rules) == (cause, ())


def test_a_tape_of_other_rows_is_no_excuse(bench):
    _, verdict = judged(bench, "noisy", tape=True, fault="same_rows")
    assert [finding.kind for finding in verdict.findings] == ["other_rows"]


@pytest.mark.parametrize(("moved", "kinds"), [("all", []), ("one", ["other_rows"])])
def test_rows_may_come_in_any_order_if_each_stays_whole(bench, moved, kinds):
    spec = RunSpec("gpt", dropout=0.2).with_variant("fault", moved)
    trace = bench.train(spec, trainer="misplaced:Reversing", steps=1, tape=True)
    assert [finding.kind for finding in bench.compare("gradients", trace).findings] == kinds


def test_near_ties_follow_the_target(bench):
    trace, verdict = judged(bench, "experts", tape=True, precision="bf16")
    assert "routing" in trace.workload.traits
    assert (verdict.findings, verdict.blind) == ([], 0)
    assert judged(bench, "experts", precision="bf16")[1].findings  # the rebuilt model cannot
    assert judged(bench, "experts", True, "summed", precision="bf16")[1].findings


def test_the_recorder_changes_no_result(bench):
    spec = RunSpec("gpt", dropout=0.2)
    assert bench.train(spec, tape=True).losses == pytest.approx(bench.train(spec).losses, rel=1e-6)


@pytest.mark.parametrize(
    "name", ["aten.from_file.default", "aten.save.default", "aten._print.default", "os.system.x"]
)
def test_a_strangers_tape_can_touch_no_file(bench, name):
    trace = bench.train(RunSpec("gpt", dropout=0.2), steps=1, tape=True)
    (file,) = trace.folder.glob("tape*.json")
    tape = json.loads(file.read_text())
    tape["calls"][0]["operator"] = name
    file.write_text(json.dumps(tape))
    with pytest.raises(Unsupported, match=name):
        bench.compare("gradients", trace)
    assert operator_named("aten.add.Tensor") is torch.ops.aten.add.Tensor
