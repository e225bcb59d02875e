"""The target runs a user's model as it was given, and the reference runs its plain form."""

import functools

import pytest
import torch
from driving import SUPPORT, TESTBED, run_suites
from given_models import LENGTHS
from in_process import Bench

from truestep import RunSpec, Unsupported, recompute_blocks
from truestep.engine.oracles.model import CpuModel
from truestep.imports import resolve
from truestep.protocol.requests import Resume
from truestep.workloads.base import open_workload
from truestep_torch.plugin import CPU

REENTRANT = (("checkpointing", "reentrant"),)
WAIVER = """
[[failure]]
target = "*"
cases = "*"
stage = "gradient"
tensors = "Stretch"
cause = "own_backward"
reason = "it differs on purpose"
"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("given"))


@functools.cache
def trained(bench, name, fault=None, steps=1, **settings):
    spec = RunSpec(name, micro_batch=4, **settings)
    return bench.train(spec, fault, workload=bench.surveyed("given_models.py", name), steps=steps)


def layout(bench, name):
    return open_workload(bench.surveyed("given_models.py", name)).layout


@pytest.mark.parametrize("variants", [(), REENTRANT], ids=["non_reentrant", "reentrant"])
@pytest.mark.parametrize(
    "name", ["cached", "adapters", "tower", "twice", "looped", "frozen_table", "own_switch"]
)
def test_every_block_recomputes_and_the_gradients_are_right(bench, name, variants):
    trace = trained(bench, name, recompute=True, variants=variants)
    assert "unrecomputable" not in trace.workload.traits
    assert trace.activity["recompute"] == len(layout(bench, name).blocks) > 0
    verdict = bench.compare("gradients", trace)
    assert (verdict.findings, verdict.judged > 5) == ([], True)


@pytest.mark.parametrize("name", ["cached", "adapters", "own_switch"])
def test_a_models_own_switch_is_used(bench, name):
    workload = open_workload(bench.surveyed("given_models.py", name))
    model = workload.build(RunSpec(name, recompute=True))
    recompute_blocks(model, workload.layout)
    blocks = [model.get_submodule(block) for block in workload.layout.blocks]
    assert not any("forward" in vars(block) for block in blocks)
    assert getattr(model, "grad_checkpointing", False) or blocks[0].gradient_checkpointing


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("switched_on", "it recomputes by itself"),
        ("stateful", "running a block twice changes the gradient of"),
        ("prefix_tuned", "with its own switch on, its forward pass raises"),
        ("probe_only", "no layer of a block is seen to run"),
    ],
)
def test_where_recompute_cannot_be_tried_it_is_said_and_the_rest_is_judged(bench, name, why):
    trace = trained(bench, name)
    assert "unrecomputable" in trace.workload.traits
    assert why in trace.workload.remarks[-1]
    assert bench.compare("gradients", trace).findings == []
    assert bool(trace.activity["recompute"]) == layout(bench, name).reentrant


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("leaky_attention", "fused_attention_differs"),
        ("heavy_experts", "grouped_experts_differ"),
        ("cut_off", "recompute_loses_gradients"),
    ],
)
def test_a_difference_from_the_plain_form_is_named(bench, name, cause):
    diagnosis = bench.diagnose("gradients", trained(bench, name))
    assert (diagnosis.cause.id, diagnosis.broken_rules) == (cause, ())


@pytest.mark.parametrize("check", ["evaluations", "loss_curve"])
def test_checks_of_the_loss_give_the_same_cause(bench, check):
    info = bench.surveyed("given_models.py", "leaky_attention")
    trace = bench.train(RunSpec(info.name), workload=info, steps=1, evaluate=(1,))
    assert bench.diagnose(check, trace).cause.id == "fused_attention_differs"


def test_a_stacks_fault_is_not_laid_on_the_plain_form(bench):
    trace = trained(bench, "cached", "summed", accumulation=3)
    assert bench.diagnose("gradients", trace).cause.id == "not_divided_by_micro_batches"


@pytest.mark.parametrize("name", ["tower", "cached"])
def test_only_the_target_runs_fused_attention(bench, name):
    def fused_calls(run):
        with torch.profiler.profile() as profile:
            result = run()
        return result, sum("flash_attention" in event.name for event in profile.events())

    trace, on_target = fused_calls(lambda: trained(bench, name, precision="bf16"))
    verdict, in_reference = fused_calls(lambda: bench.compare("gradients", trace))
    assert (verdict.findings, on_target > 0, in_reference) == ([], True, 0)


@pytest.mark.parametrize("name", ["left_padded", "left_padded_eager"])
def test_padding_on_the_left_is_no_alarm(bench, name):
    trace = trained(bench, name)
    verdict = bench.compare("gradients", trace)
    assert (verdict.findings, verdict.blind, verdict.judged > 5) == ([], 0, True)
    assert any("attend to nothing" in line for line in trace.workload.remarks) == (
        name == "left_padded"
    )


def test_masks_go_on_weights_that_always_get_gradients(bench):
    assert {name.split(".")[-3] for name in layout(bench, "new_adapters").maskable} == {"lora_B"}
    assert not any("experts" in name for name in layout(bench, "heavy_experts").maskable)


def test_lazy_layers_get_their_shapes_before_the_stack_sees_them(bench):
    assert bench.compare("gradients", trained(bench, "lazy")).findings == []
    found = bench.compare("gradients", trained(bench, "lazy", "one_percent")).findings
    assert "head.weight" in {finding.tensor for finding in found}


def test_gradients_too_small_to_clip_are_no_failure(bench):
    with pytest.raises(Unsupported, match="too small to clip"):
        bench.compare("updates", trained(bench, "faint", clip=0.05), clipping_bites=True)


def test_a_type_that_the_model_does_not_take_is_not_laid_on_the_stack(bench, monkeypatch):
    with pytest.raises(Unsupported, match="does not run in bf16 in plain PyTorch"):
        trained(bench, "float32_only", precision="bf16")

    def crash(*_):
        raise RuntimeError("the stack's own")

    monkeypatch.setattr(resolve(CPU.trainer), "accumulate", crash)
    with pytest.raises(RuntimeError, match="the stack's own"):
        trained(bench, "float32_only", precision="bf16")


def test_ragged_batches_are_all_drawn_from(bench):
    trace = trained(bench, "ragged", steps=6)
    batches = [CpuModel(trace).batch(index).inputs for index in range(6)]
    lengths = [batch["input_ids"].shape[1] for batch in batches]
    assert (lengths[:3], set(lengths)) == ([5, 12, 3], set(LENGTHS))
    assert "6 shapes" in trace.workload.remarks[0]
    static = RunSpec("ragged", one_shape=True)
    assert open_workload(trace.workload).batch(static, 1).inputs["input_ids"].shape[1] == 5


def test_rows_that_are_left_out_are_owned_up_to(bench):
    assert "only the first 512 rows" in bench.surveyed("given_models.py", "endless").remarks[0]
    assert bench.surveyed("given_models.py", "tower").remarks == ()


@pytest.mark.parametrize("name", ["saves_adapters", "adapters"])
def test_a_checkpoint_may_hold_only_what_trains(bench, name):
    spec, info = RunSpec(name, optimizer="adamw"), bench.surveyed("given_models.py", name)
    saving = bench.train(spec, workload=info, steps=3, save=(1,))
    file = saving.checkpoint.path / "state.pt"
    state, other = torch.load(file), open_workload(info).build(spec.with_other_weights())
    # What a load that skips the frozen weights would leave in their place.
    frozen = {n: p.data for n, p in other.named_parameters() if not p.requires_grad}
    torch.save({**state, "model": {**state["model"], **frozen}}, file)
    resume = Resume.of(saving.checkpoint)
    resumed = bench.train(spec.with_other_weights(), workload=info, steps=2, resume=resume)
    assert list(resumed.losses) == list(saving.losses)[1:]
    assert bench.compare("gradients", saving).findings == []


@pytest.mark.slow
def test_a_function_that_differs_at_one_length_is_waived_and_the_rest_is_judged(tmp_path):
    (tmp_path / "known.toml").write_text(WAIVER)
    run = run_suites(
        tmp_path,
        *(*TESTBED, "--target=cpu:eager", "--target=faulty:one_percent"),
        f"--workload={SUPPORT / 'given_models.py'}:wrong_at_one_length",
        *("--known-failures=known.toml", "-k", "test_gradients and fp32-sgd"),
    )
    assert run.case("cpu:eager")["outcome"] == "known", run.output
    assert run.case("one_percent")["outcome"] == "failed", run.output
