"""A known failure excuses what its fault explains, and a second fault beside it still shows."""

import dataclasses
import re

import pytest
import torch
from driving import ROOT
from in_process import Bench

from truestep import Finding, RunSpec
from truestep.findings.causes import CAUSES
from truestep.frontends.selftest.planted import with_fault
from truestep.protocol.requests import Attribute, Compare, Diagnose, Resume
from truestep.results.storage.known import read_known_failures
from truestep.runs.judging.judge import Judge, Mismatch, comparison
from truestep.trace import TraceFile
from truestep.worker.reference import attribute, compare, diagnose
from truestep_torch.trainer import TorchTrainer

HANDLERS = {Compare: compare, Diagnose: diagnose, Attribute: attribute}
PLAIN = RunSpec("gpt", accumulation=3)
ADAM = RunSpec("probe", optimizer="adamw")
AWKWARD = RunSpec("awkward", accumulation=3)
OF_TORCH = read_known_failures(ROOT / "plugins/truestep_torch/known_failures.toml")
SUMMED = 'stage = "gradient"\ncause = "not_divided_by_micro_batches"'


class Late(TorchTrainer):
    """Multiplies one gradient in the third step."""

    turn, factor = 0, 1.5

    def accumulate(self, micro_batches):
        loss = super().accumulate(micro_batches)
        self.turn += 1
        if self.turn == 3:
            self.model.norm.bias.grad *= self.factor
        return loss


class LateNan(Late):
    factor = float("nan")


class LateMissing(Late):
    factor = 1

    def gradients(self):
        return {n: g for n, g in super().gradients().items() if (n, self.turn) != ("norm.bias", 3)}


class InflatesVariance(TorchTrainer):
    def __init__(self, model, spec, context):
        def inflate(norm, inputs):
            norm.running_var.data *= 1.01

        model.blocks[0].norm.register_forward_pre_hook(inflate)
        super().__init__(model, spec, context)


class ReadsBySteps(TorchTrainer):
    """Saves as torch.distributed.checkpoint does before the first step."""

    def save(self, root, progress):
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        get_optimizer_state_dict(self.model, self.optimizer)
        return super().save(root, progress)


class LosesDecay(ReadsBySteps):
    def load(self, path, weights_only):
        progress = super().load(path, weights_only)
        for group in self.optimizer.param_groups:
            group["weight_decay"] = 0.0
        return progress


OtherBeta = with_fault(TorchTrainer, "default_beta2")
OneBlock = with_fault(TorchTrainer, "one_block")
Narrowed = with_fault(TorchTrainer, "weights_narrowed")


@pytest.fixture
def bench(tmp_path):
    threads = torch.get_num_threads()
    yield Bench(tmp_path)
    torch.set_num_threads(threads)


def entries(folder, *bodies):
    rest = 'target = "*"\ncases = "*"\nversions = { torch = ">=2" }\nreason = "why"'
    (folder / "known.toml").write_text("".join(f"[[failure]]\n{rest}\n{b}\n" for b in bodies))
    return read_known_failures(folder / "known.toml")


def train(bench, spec, fault=None, under=None, **plan):
    trainer = {"trainer": f"{__name__}:{under}"} if under else {}
    return bench.train(spec, fault, **trainer, **plan)


def judged(bench, known, check, *traces, **settings):
    def ask(request):
        return HANDLERS[type(request)](bench.rank, request)

    judge = Judge(ask, "here", known)
    judge.message = ""
    try:
        request = comparison(check, *traces, **settings)
        judge.compare("", request, traces[0], lambda step: None, lambda finding: None)
    except Mismatch as mismatch:
        judge.message = str(mismatch)
    assert not judge.broken_rules
    return judge


@pytest.mark.parametrize("entry", [SUMMED, 'stage = "gradient"\nfactor = 3'])
@pytest.mark.parametrize(
    ("second", "step", "kind"),
    [(None, 0, ""), ("Late", 3, "over_limit"), ("LateNan", 3, "not_finite")],
)
def test_a_later_fault_in_a_tensor_that_is_known_to_be_wrong(bench, entry, second, step, kind):
    trace = train(bench, PLAIN, "summed", second)
    judge = judged(bench, entries(bench.folder, entry), "gradients", trace)
    assert judge.known_hit
    found = [(f.step, f.tensor, f.kind) for f in judge.unexpected]
    assert found == [(step, "norm.bias", kind)] * bool(second)
    if second:  # as a bundle is judged again
        check = judge.failed_check
        again = compare(bench.rank, Compare(check.check, check.traces, {}, check.imitating))
        left = [f.tensor for f in again.findings if (f.stage, f.step, f.tensor) not in check.known]
        assert left == ["norm.bias"]


@pytest.mark.parametrize(
    ("second", "kinds"), [("Late", []), ("LateNan", ["not_finite"]), ("LateMissing", ["missing"])]
)
def test_a_wildcard_hides_no_later_nan_or_missing_tensor(bench, second, kinds):
    known = entries(bench.folder, 'stage = "gradient"\ntensors = "*"')
    judge = judged(bench, known, "gradients", train(bench, PLAIN, "summed", second))
    assert [finding.kind for finding in judge.unexpected] == kinds


def test_a_second_fault_in_the_same_step_is_diagnosed(bench):
    trace = train(bench, PLAIN, "summed", "OneBlock")
    judge = judged(bench, entries(bench.folder, SUMMED), "gradients", trace)
    assert judge.unexpected[0].cause == "backward_after_layer"
    assert "allowing for the known failure" in judge.message


def test_a_cause_does_not_excuse_another_fault_alone(bench):
    trace = train(bench, PLAIN, "one_percent")
    judge = judged(bench, entries(bench.folder, SUMMED), "gradients", trace)
    assert (judge.known_hit, judge.unexpected[0].cause) == ([], "too_large")


def test_a_diagnosed_cause_excuses_only_the_tensors_that_it_explains(bench):
    known = entries(bench.folder, 'stage = "gradient"\ncause = "too_large"')
    assert not judged(bench, known, "gradients", train(bench, PLAIN, "one_percent")).unexpected
    judge = judged(bench, known, "gradients", train(bench, PLAIN, "one_percent", "Late"))
    assert [(f.step, f.tensor) for f in judge.unexpected] == [(3, "norm.bias")]


@pytest.mark.parametrize("second", [None, "OtherBeta"])
def test_an_optimizer_fault_beside_a_hidden_step(bench, second):
    known = entries(bench.folder, 'stage = ["update", "optimizer"]\ncause = "adam_ahead"')
    judge = judged(bench, known, "updates", train(bench, ADAM, "step_ahead", second))
    assert judge.known_hit
    assert [f.cause for f in judge.unexpected[:1]] == ["other_beta2"] * bool(second)


@pytest.mark.parametrize("second", [None, "Narrowed"])
def test_starting_weights_beside_a_hidden_step(bench, second):
    known = entries(bench.folder, 'stage = "start"\ncause = "decayed_by_hidden_step"')
    judge = judged(bench, known, "gradients", train(bench, ADAM, "step_ahead", second))
    assert (bool(judge.known_hit), bool(judge.unexpected)) == (not second, bool(second))


@pytest.mark.parametrize("second", [None, "InflatesVariance"])
def test_a_buffer_fault_beside_recompute(bench, second):
    on, off = (train(bench, AWKWARD.replace(recompute=r), None, second) for r in (True, False))
    alone = judged(bench, OF_TORCH[:1], "buffers", on)
    both = judged(bench, OF_TORCH[:1], "same", on, off, bit_exact=False)
    for judge in (alone, both):
        assert judge.known_hit
        names = sorted(finding.tensor.rpartition(".")[2] for finding in judge.unexpected)
        assert names == ["running_var"] * bool(second)


@pytest.mark.parametrize("trainer", ["ReadsBySteps", "LosesDecay"])
def test_a_resume_fault_beside_a_known_one(bench, trainer):
    saved = train(bench, ADAM, None, trainer, steps=0, save=(0,)).checkpoint
    resumed = train(bench, ADAM.with_other_weights(), None, trainer, resume=Resume.of(saved))
    record = TraceFile.read(resumed.folder)
    dataclasses.replace(record, resumed_from=saved.before.folder.name).write(resumed.folder)
    known = [entry for entry in OF_TORCH if entry.cause == "adam_ahead"]
    judge = judged(bench, known, "same", resumed, train(bench, ADAM), bit_exact=True)
    assert judge.known_hit
    assert bool(judge.unexpected) == (trainer == "LosesDecay")


@pytest.mark.parametrize(
    "finding",
    [
        Finding.of("not_finite", ("gradient", 1, "a.b")),
        Finding.of("missing", ("gradient", 1, "a.b")),
        Finding("gradient", 1, "a.b", error=float("inf")),
        Finding("gradient", 1, "a.b", error=float("nan")),
    ],
)
def test_only_its_name_or_its_kind_excuses_a_nan_or_a_missing_tensor(tmp_path, finding):
    keys = (
        'tensors = "*"',
        'tensors = "a.*"',
        'tensors = "A.b"',
        'kind = ["missing", "not_finite"]',
    )
    known = entries(tmp_path, *(f'stage = "gradient"\n{key}' for key in keys))
    assert [entry.expects(finding) for entry in known] == [False, False, True, bool(finding.kind)]


def test_every_entry_of_ours_names_its_cause_its_factor_or_its_message(tmp_path):
    folders = ("plugins", "examples", "benchmarks")
    files = [file for folder in folders for file in (ROOT / folder).rglob("known_failures.toml")]
    example = (
        ROOT / "harness/truestep/frontends/scaffold/files/known_failures.toml.in"
    ).read_text()
    (tmp_path / "example.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", example))
    assert len(files) >= 5
    for file in (*files, tmp_path / "example.toml"):
        own = "".join(path.read_text() for path in file.parent.rglob("*.py"))
        known = read_known_failures(file)
        assert known
        for entry in known:
            assert all(re.fullmatch(r"\w+: [^*]+\*?", text) for text in entry.raises), entry.origin
            is_named = entry.cause in CAUSES or (entry.cause and f'"{entry.cause}"' in own)
            assert is_named or entry.factor is not None or not entry.stages, entry.origin
