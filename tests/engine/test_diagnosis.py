"""The rules for likely causes, each on a fault that it should name, and judged by id."""

import ast
import hashlib

import pytest
from driving import ROOT
from in_process import Bench

from truestep import RunSpec
from truestep.engine.causes import explain, gradients
from truestep.engine.causes.optimizers import told_apart
from truestep.findings import Finding, Verdict
from truestep.findings.causes import CAUSES
from truestep.findings.kinds import KINDS
from truestep.frontends.selftest.catalog import FAULTS
from truestep.protocol.requests import Resume
from truestep.runs.judging.diagnose import diagnosed
from truestep.runs.judging.judge import comparison
from truestep.runs.judging.messages import describe_findings
from truestep.worker import reference

PLAIN, AWKWARD = RunSpec("gpt", accumulation=3), RunSpec("awkward")
ADAM = RunSpec("probe", optimizer="adamw")
SCHEDULED = ADAM.replace(schedule="cosine")


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.parametrize(
    ("fault", "spec", "check", "cause"),
    [
        ("summed", PLAIN, "gradients", "not_divided_by_micro_batches"),
        ("averaged_twice", PLAIN, "gradients", "divided_twice_by_micro_batches"),
        ("one_percent", PLAIN, "gradients", "too_large"),
        ("late_halving", PLAIN, "gradients", "too_small"),
        ("last_only", PLAIN, "gradients", "accumulation_lost"),
        ("first_lost", PLAIN, "gradients", "micro_batch_left_out"),
        ("same_rows", PLAIN, "gradients", "same_rows_in_micro_batches"),
        ("one_block", PLAIN, "gradients", "backward_after_layer"),
        ("block_detached", PLAIN, "gradients", "gradient_lost"),
        ("head_share_lost", PLAIN, "gradients", "tie_loses_a_use"),
        ("all_zero", PLAIN, "gradients", "gradients_aliased"),
        ("weights_narrowed", PLAIN, "gradients", "through_fp16"),
        ("padding_row", AWKWARD, "gradients", "padding_row_trained"),
        ("strides_ignored", AWKWARD, "gradients", "strides_ignored"),
        ("statistics_twice", AWKWARD, "buffers", "buffers_updated_twice"),
        ("untied", PLAIN, "updates", "tie_broken"),
        ("default_beta1", ADAM, "updates", "other_beta1"),
        ("no_decay", ADAM, "updates", "no_weight_decay"),
        ("constant_rate", SCHEDULED, "updates", "schedule_ignored"),
        ("long_warmup", SCHEDULED, "updates", "warmup_too_long"),
        ("one_group", ADAM.replace(groups=True), "updates", "one_group"),
    ],
)
def test_a_fault_in_a_step(bench, fault, spec, check, cause):
    diagnosis = bench.diagnose(check, bench.train(spec, fault))
    assert (diagnosis.cause.id, diagnosis.broken_rules) == (cause, ())


def test_a_threshold_and_an_eps_that_fit_alike_are_both_named(bench):
    spec = ADAM.replace(clip=0.05)
    both = bench.diagnose("updates", bench.train(spec, "shard_norm")).cause
    assert both.id == "other_clip"
    assert ("0.0707 for the clipping" in both.text, "for the eps" in both.text) == (True, True)
    alone = bench.diagnose("updates", bench.train(spec, "default_eps")).cause
    assert (alone.id, "clipping" in alone.text) == ("other_eps", False)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("optimizer_lost", "optimizer_reset"),
        ("nothing_loaded", "weights_reset"),
        ("position_lost", "counters_reset"),
        ("step_off_by_one", "step_off_by_one"),
        ("stale_checkpoint", "stale_checkpoint"),
    ],
)
def test_a_fault_in_a_resume(bench, fault, cause):
    saving = bench.train(ADAM, fault, save=(3,))
    resume, saved = Resume.of(saving.checkpoint), saving.checkpoint.before.name
    loaded = bench.train(ADAM.with_other_weights(), fault, steps=0, resume=resume)
    diagnosis = bench.diagnose("load", loaded, saving, saved_state=saved, weights_only=False)
    assert (diagnosis.cause.id, diagnosis.broken_rules) == (cause, ())


def test_a_rule_that_raises_is_reported_and_the_next_one_is_tried(bench, monkeypatch):
    def brittle(evidence):
        raise KeyError("no such tensor")

    monkeypatch.setitem(explain._RULES, "gradients", (brittle, gradients.scaled))
    trace = bench.train(PLAIN, "summed", steps=1)
    findings, broken = diagnosed(
        lambda request: reference.diagnose(bench.rank, request),
        comparison("gradients", trace),
        bench.compare("gradients", trace).findings,
        lambda step: None,
    )
    message = describe_findings(Verdict(findings), "", "cpu:eager", trace, broken)
    assert findings[0].cause == "not_divided_by_micro_batches"
    assert "test_diagnosis.brittle raised KeyError: 'no such tensor'" in message


def test_judging_writes_nothing_into_a_trace(bench):
    def contents():
        return {p: hashlib.sha256(p.read_bytes()).digest() for p in trace.folder.rglob("*")}

    trace = bench.train(PLAIN, "activations_narrowed", steps=1)
    before = contents()
    assert bench.diagnose("gradients", trace).wants_outputs
    assert contents() == before


def test_every_id_is_in_use_and_every_use_has_an_id():
    texts, called = set(), {"cause": set(), "of": set()}
    for path in (*ROOT.glob("harness/**/*.py"), *ROOT.glob("suites/**/*.py")):
        parts = ast.parse(path.read_text()).body
        if path.match("findings/causes.py"):  # its table is no use of an id, but its functions are
            parts = [part for part in parts if isinstance(part, ast.FunctionDef)]
        elif path.parent.name in ("findings", "selftest"):
            continue
        for node in (node for part in parts for node in ast.walk(part)):
            if isinstance(node, ast.Constant):
                texts.add(node.value)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("cause", "Finding.of"):
                name = ast.unparse(node.func).rpartition(".")[2]
                called[name] |= {a.value for a in node.args[:1] if isinstance(a, ast.Constant)}
    assert called["cause"] <= CAUSES.keys() <= texts
    assert called["of"] <= KINDS.keys() <= texts
    assert {cause for fault in FAULTS for cause in fault.causes.split()} <= CAUSES.keys()


def test_words_come_from_the_id():
    finding = Finding.of("wrong_shape", ("start", 0, "w"), found=(2,), right=(3,))
    assert (finding.kind, finding.detail) == ("wrong_shape", "has shape (2,), not (3,)")


@pytest.mark.parametrize(("found", "text"), [(0.79980469, "0.7998"), (0.90002, "0.9")])
def test_a_fitted_number_has_the_digits_to_differ_from_the_right_one(found, text):
    assert told_apart(found, 0.8) == text
