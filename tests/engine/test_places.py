"""A diagnosis names the place of a fault, and names none that it has not tested."""

import pytest
from driving import SUPPORT
from in_process import Bench

from truestep import RunSpec
from truestep.protocol.requests import Survey
from truestep.runs.planning.own_models import OwnModel
from truestep.worker.survey import survey


def why(folder, model, trainer, fault, **settings):
    bench, workload = Bench(folder), None
    if model in ("pooled", "branches"):
        own = OwnModel(f"misplaced.py:{model}", model, SUPPORT)
        workload = survey(bench.rank, Survey(own.unsurveyed(folder / "sources")))
    spec = RunSpec(model, **settings).with_variant("fault", fault)
    trace = bench.train(spec, trainer=f"misplaced:{trainer}", workload=workload, steps=1)
    diagnosis = bench.diagnose("gradients", trace)
    assert diagnosis.broken_rules == ()
    return diagnosis.cause


@pytest.mark.parametrize(
    ("model", "operator", "right", "wrong", "between"),
    [
        ("pooled", "avg_pool2d_backward", "4 (Linear)", "0 (Conv2d)", "2 (AvgPool2d)"),
        ("branches", "softplus_backward", "head (Linear)", "left (Linear)", "Softplus"),
        ("kernel_vision", "upsample_bilinear2d_backward", "grouped", "norm", "UpsampleBilinear2D"),
        ("kernel_decoder", "silu_backward", "blocks.1.down", "blocks.1.gate", "Silu in blocks.1"),
    ],
)
def test_the_modules_between_which_gradients_part(tmp_path, model, operator, right, wrong, between):
    found = why(tmp_path, model, "WrongKernel", operator)
    assert found.id == "backward_after_layer"
    ends, _, middle = found.text.partition(";")
    assert (f"between {right}" in ends, f"and {wrong}" in ends, between in middle) == (True,) * 3


@pytest.mark.parametrize(
    ("model", "operator", "named"),
    [
        ("pooled", "convolution_backward:1", "0.weight, which belongs to 0 (Conv2d)"),
        ("bert", "native_layer_norm_backward:1", "the weight of all 6 LayerNorm layers"),
    ],
)
def test_layers_whose_own_gradients_are_wrong_are_named(tmp_path, model, operator, named):
    found = why(tmp_path, model, "WrongKernel", operator)
    assert (found.id, found.text.endswith(named)) == ("one_module", True), found.text


def test_biases_that_are_added_up_in_16_bits(tmp_path):
    found = why(tmp_path, "kernel_vision", "NarrowBiasSums", "", precision="bf16", micro_batch=16)
    assert (found.id, found.text.split()[-1]) == ("narrow_bias_sums", "bf16")


@pytest.mark.parametrize(("place", "precision"), [(1, "bf16"), (2, "fp32")])
def test_a_wrong_weight_or_float32_is_no_narrow_sum(tmp_path, place, precision):
    fault = f"convolution_backward:{place}"
    found = why(tmp_path, "kernel_vision", "WrongKernel", fault, precision=precision)
    assert found is None or found.id != "narrow_bias_sums"


@pytest.mark.parametrize("model", ["gpt", "gpt2", "bert"])
def test_a_wrong_embedding_kernel_is_no_broken_tie(tmp_path, model):
    found = why(tmp_path, model, "WrongKernel", "embedding_dense_backward")
    assert (found.id != "tie_loses_a_use", "Embedding" in found.text) == (True, True), found.text


def test_a_tie_names_the_use_that_it_lost(tmp_path):
    bench = Bench(tmp_path)
    for fault in ("head_share_lost", "untied"):
        found = bench.diagnose("gradients", bench.train(RunSpec("gpt"), fault, steps=1)).cause
        assert (found.id, found.text.split()[-1]) == ("tie_loses_a_use", "head.weight")
    assert bench.compare("gradients", bench.train(RunSpec("gpt"), steps=1)).findings == []


@pytest.mark.parametrize(
    ("model", "pair", "settings"),
    [
        ("branches", "left.weight right.weight", {}),
        ("branches", "left.weight head.weight", {"accumulation": 3}),
        ("kernel_decoder", "blocks.0.up.weight blocks.1.down.weight", {"precision": "bf16"}),
    ],
)
def test_mixed_gradients_name_both_tensors(tmp_path, model, pair, settings):
    found = why(tmp_path, model, "Exchanging", pair, **settings)
    assert found.id == "tensors_mixed"
    assert all(name in found.text for name in pair.split())


def test_a_block_that_backward_passes_by_mixes_nothing(tmp_path):
    """The bias before it then gets exactly the gradient of the bias at its end."""
    bench = Bench(tmp_path)
    found = bench.diagnose("gradients", bench.train(RunSpec("bert"), "block_detached", steps=1))
    assert found.cause.text == "the gradient of bert.encoder.layer.0 (BertLayer) is lost"


def test_a_module_is_said_to_lose_its_gradient_only_if_all_of_it_does(tmp_path):
    (one := tmp_path / "one").mkdir()
    found = why(one, "branches", "Losing", "left.weight left.bias")
    assert found.text == "the gradient of left (Linear) is lost"
    names = ("blocks.0.up.weight", "blocks.1.up.weight")
    found = why(tmp_path, "kernel_decoder", "Losing", " ".join(names))
    assert (found.id, all(name in found.text for name in names)) == ("gradient_lost", True)
