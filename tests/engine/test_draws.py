"""The check of random operators: what it catches, and whom it blames."""

import contextlib
import dataclasses
import subprocess
import sys
import types
import warnings

import pytest
import torch

from truestep.engine.checks.kernels.draws import judge_draws
from truestep.engine.measure.chance import MOST_TESTS, try_draws
from truestep.worker.chance import draws as worker
from truestep.worker.chance.draws_script import draws_script
from truestep.workloads.kernels.drawing import Drawing, controls, take_draws
from truestep.workloads.kernels.random_calls import DRAWINGS

CPU = torch.device("cpu")
NORMAL = Drawing("aten.normal_", "blank().normal_()", "normal(0, 1)", "float32", "contiguous", 129)
NARROW = """
import torch
library = torch.library.Library("aten", "IMPL")

def normal_(x, mean=0, std=1, generator=None):
    return x.copy_(torch.special.ndtri(torch.rand(x.shape, generator=generator)) * 0.9 * std + mean)

library.impl("normal_", normal_, "CPU")
"""


@pytest.fixture(autouse=True)
def own_random_state():
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a kernel that is replaced
        yield


def first_fault(drawing, steer=None):
    draws = take_draws(drawing, CPU, 0, steer or controls(CPU))
    return next((t for t in try_draws(draws, drawing.law, drawing.dtype) if t.excess > 1), None)


def judged(folder, monkeypatch=None, *operators):
    if operators:
        few = {k: d for k, d in DRAWINGS.items() if d.operator[5:] in operators and d.rows < 1000}
        monkeypatch.setattr(worker, "DRAWINGS", few)
    worker.write_draws(folder, CPU, 0)
    return judge_draws(types.SimpleNamespace(trace=types.SimpleNamespace(folder=folder)))


@contextlib.contextmanager
def kernels(source):
    exec(source, names := {})
    try:
        yield
    finally:
        names["library"]._destroy()


def test_torchs_own_are_right(tmp_path):
    verdict = judged(tmp_path)
    assert (verdict.findings, verdict.notes) == ([], [])
    assert set(verdict.operators) == {drawing.operator for drawing in DRAWINGS.values()}
    statuses = {(row.operator, row.dtype): row.status for row in verdict.tried}
    assert statuses["aten._standard_gamma", "float16"] == "refused"
    assert statuses["aten._standard_gamma", "float32"] == "right"
    assert 6 * len(DRAWINGS) <= MOST_TESTS  # three laws, and three tests of relations


@pytest.mark.parametrize(
    ("call", "changes", "says"),
    [
        ("blank().normal_(0, 0.95)", {}, "should be"),
        ("blank().normal_().clamp(-3, 3)", {}, "should be"),
        ("blank().normal_(0, 0.8)", {"dtype": "bfloat16"}, "should be"),
        ("(lambda x: (x[:-1].normal_(), x)[1])(blank())", {}, "510 of 65,790 results are imposs"),
        (
            "(lambda x: (x.contiguous().normal_(), x)[1])(blank())",
            {"layout": "sliced"},
            "such as nan",
        ),
        ("torch.randn(1, 255).expand(size)", {}, "apart in one call"),
        ("torch.randn(30_011).repeat(2)[:count]", {}, "30,011 apart"),
        ("(lambda x: torch.stack([x, -x], 1))(blank().normal_())", {}, "255 apart"),
        ("torch.randn(count, 1) * (torch.rand(count, 2) - 0.5).sign()", {}, "1 apart"),
        ("torch.randn(size, generator=torch.Generator())", {}, "give the same numbers"),
        ("torch.randn(size, generator=torch.Generator())", {"layout": "tiny"}, "the same numbers"),
        ("(blank().normal_(), blank().normal_())", {}, "disagree with its own mask"),
        ("torch.randint(count, size)", {"law": "shuffled(count)", "dtype": "int64"}, "twice"),
        ("torch.randn(size) if '**g' else 0", {}, "two generators with one seed"),
    ],
)
def test_a_fault_is_found(call, changes, says):
    assert says in first_fault(dataclasses.replace(NORMAL, call=call, **changes)).words
    twin = {key: value for key, value in changes.items() if "law" not in changes}
    assert first_fault(dataclasses.replace(NORMAL, **twin)) is None


def test_a_counter_that_moves_too_little():
    stream = torch.randn(40_000)
    draws = {"first": stream[None, :30_000], "next": stream[None, 7_500:37_500]}
    faults = [t.words for t in try_draws(draws, NORMAL.law, "float32") if t.excess > 1]
    assert faults == ["two calls in a row are related, at a shift of 7,500 (correlation 1)"]


@pytest.mark.parametrize(
    ("name", "broken", "says"),
    [
        ("seed", lambda number: None, "other numbers each time under one seed"),
        ("seed", lambda number: torch.manual_seed(0), "two seeds give the same numbers"),
        ("state", lambda: lambda: None, "one restored state"),
    ],
)
def test_a_generator_that_cannot_be_steered(name, broken, says):
    assert says in first_fault(NORMAL, {**controls(CPU), name: broken}).words


def test_a_seed_that_reaches_no_operator_is_one_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "controls", lambda device: {"seed": lambda number: None})
    names = ("uniform_", "rand", "randn", "poisson", "cauchy_", "randint_like")
    verdict = judged(tmp_path, monkeypatch, *names)
    assert [(f.tensor, f.cause) for f in verdict.findings] == [("aten.uniform_", "wrong_generator")]
    assert "not tried with a restored state or a generator of their own" in verdict.notes[0]


def test_only_the_operator_beneath_is_blamed_and_its_script_needs_only_torch(tmp_path, monkeypatch):
    with kernels(NARROW):
        verdict = judged(tmp_path, monkeypatch, "normal_", "randn", "rand")
    (finding,) = verdict.findings
    assert (finding.stage, finding.tensor) == ("operator", "aten.normal_")
    statuses = {row.operator[5:]: row.status for row in verdict.tried if row.dtype == "float32"}
    assert statuses == {"normal_": "wrong", "rand": "right", "randn": "not_judged"}
    text = draws_script(types.SimpleNamespace(folder=tmp_path), finding)
    assert "truestep" not in text
    (tmp_path / "repeat.py").write_text(text)
    (tmp_path / "narrow.py").write_text(NARROW)
    for modules, status, says in (["narrow"], 1, "should be"), ([], 0, "right"):
        words = [sys.executable, "repeat.py", *modules]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, says in done.stdout + done.stderr) == (status, True), done.stderr
