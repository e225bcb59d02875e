"""The less common public ways to write a check. All pass on version 2.0 of the stack."""

import dataclasses
import json
import os
from pathlib import Path

import pytest

from truestep import Finding, RunSpec, Trace, Verdict
from truestep.testing import Mismatch, assert_gradients_match, assert_same, assert_that, cases

on_probe = cases(lambda scope: [scope.shape(RunSpec("probe"))], labels=False)


@on_probe
def test_device_has_its_attributes(device):
    released = json.loads(Path(os.environ["RELEASED_SURFACE"]).read_text())["device"]
    assert {name for name in released if not hasattr(device, name)} <= {"failed_check"}
    assert (device.name, device.level, device.options["sdk"]) == ("sample:default", "quick", "2.0")
    assert device.backend.versions["sample_sdk"] == "2.0"
    assert device.config.has("gradients")


@on_probe
def test_a_trace_knows_its_device(device, spec):
    trace = device.train(spec, 2, save=True)
    assert trace.device is device
    assert trace[1:].device is device
    assert dataclasses.replace(trace, notes=()).device is device
    assert Trace.read(trace.folder) == trace
    assert device.traces[trace.folder] == trace
    first, second = trace.steps
    assert [first.loss, second.loss] == trace.losses
    assert (second.number, second.batch) == (first.number + 1, first.batch + 1)
    assert first.seconds >= 0
    assert first.before.file().exists()
    assert second.after.step == trace.final.step == trace.checkpoint.before.step == 2


@on_probe
def test_call_the_plugins_function(device, spec):
    replies = device.call(spec, "truestep_sample.trainer:echo", word=["a", 1])
    assert replies == [{"word": ["a", 1], "rank": 0, "workload": "probe"}]


@on_probe
def test_report_findings_of_our_own(device, spec):
    device.report("nothing", spec, Verdict([], 2))
    finding = Finding("update", 4, "our.weight", 0.5, 0.01, 1.5, 0, "our detail", "our hint", "fc")
    with pytest.raises(Mismatch, match=r"(?s)our\.weight.*our hint"):
        device.report("with ours", device.train(spec, steps=2), Verdict([finding], 3, 1, 0.25))
    verdict = device.verdict
    assert (verdict.findings, verdict.judged, verdict.blind) == ([finding], 5, 1)


@on_probe
def test_a_fact_with_a_cause(device, spec):
    trace = device.train(spec, steps=2)
    assert_that(True, trace, "save", "our file", "is absent")
    with pytest.raises(Mismatch, match=r"(?s)is absent.*likely cause: the dog ate it"):
        assert_that(False, trace, "save", "our file", "is absent", cause="the dog ate it")


@on_probe
def test_notes_and_the_cpu(device, spec):
    device.notes += ["a note of our own"]
    theirs = device.cpu.train(spec, steps=2)
    assert_gradients_match(theirs)
    assert device.verdict.judged > 0
    assert_same(device.train(spec, steps=2), theirs, "with plain PyTorch")


def pair(scope):
    spec = scope.shape(RunSpec("line", "fp32", "momentum"), pinned=False)
    assert [sibling.name for sibling in scope.siblings()] == [scope.name] == ["sample:default"]
    assert (scope.level, scope.seed, scope.ranks, scope.chosen_workloads) == ("quick", 0, 2, ())
    assert (scope.selection.name, "sdk" in scope.selection.options) == ("sample", True)
    assert not any([scope.compiles, scope.shares_checks, scope.is_large("line")])
    assert (scope.processes(1), scope.devices(1)) == (0, 1)
    assert scope.has_trait(RunSpec("probe"), "splits")
    assert scope.can_run(spec, ["gradients"])
    assert "recompute" in scope.why_not(spec, ["recompute"])
    yield spec, spec.replace(groups=True)


@cases(pair, ["gradients"])
def test_scope_and_a_plugins_workload(device, spec, other_spec, truestep_case):
    assert truestep_case.specs == (spec, other_spec)
    assert truestep_case.scope.name == device.name
    assert_gradients_match(device.train(other_spec, steps=2))
