import pytest
import torch
import unit_scaling.functional as U

from truestep import RunSpec
from truestep.workloads import gpt, unit_scaled
from truestep.workloads.base import open_workload
from truestep.workloads.catalog import BUILT_IN

LARGE = [info for info in BUILT_IN if info.parameters]
OFFLINE = {info.name: info for info in BUILT_IN if info.name != "bert_text" and info not in LARGE}


def built(name, **settings):
    spec = RunSpec(name, **settings)
    workload = open_workload(OFFLINE[name])
    return workload, workload.build(spec), workload.batch(spec, 0)


@pytest.mark.parametrize("info", LARGE, ids=lambda info: info.name)
def test_a_large_model_has_its_stated_size_and_full_rows(info):
    workload, spec = open_workload(info), RunSpec(info.name)
    with torch.device("meta"):
        assert sum(p.numel() for p in workload.module(spec).parameters()) == info.parameters
    assert workload.batch(spec, 0).inputs["attention_mask"].all()


@pytest.mark.parametrize("name", OFFLINE)
def test_weights_are_seeded_and_every_row_differs(name):
    workload, model, batch = built(name, accumulation=3, replicas=2)
    again, other = workload.build(batch.spec), workload.build(batch.spec.with_other_weights())
    assert all(map(torch.equal, model.parameters(), again.parameters()))
    assert not all(map(torch.equal, model.parameters(), other.parameters()))
    later = workload.batch(batch.spec, workload.shapes())  # the next of its shape
    rows = torch.cat([next(iter(b.inputs.values())) for b in (batch, later)])
    assert len(rows.unique(dim=0)) == 24


@pytest.mark.parametrize("name", OFFLINE)
def test_the_declared_traits_are_true(name):
    workload, model, batch = built(name, accumulation=6, dropout=0.5)
    traits, layout, micro_batches = OFFLINE[name].traits, workload.layout, batch.micro_batches()
    buffers = [buffer.clone() for buffer in model.buffers()]
    assert (model(micro_batches[0]) != model(micro_batches[0])) == ("dropout" in traits)
    assert (not all(map(torch.equal, buffers, model.buffers()))) == ("buffers" in traits)
    assert (len({workload.tokens(micro) for micro in micro_batches}) > 1) == ("padding" in traits)
    assert bool(layout.blocks) == ("blocks" in traits)
    assert bool(layout.embedding) == ("embedding" in traits)
    assert len(workload.masks(model, 1)) == 2
    if layout.head:
        assert (
            model.get_submodule(layout.head).weight is model.get_submodule(layout.embedding).weight
        )


def test_the_awkward_network_has_its_awkward_parts():
    _, model, batch = built("awkward")
    model(batch.inputs).backward()
    without = {name.rpartition(".")[0] for name, p in model.named_parameters() if p.grad is None}
    assert without == {"blocks.0.frozen", "stem.unused"}
    assert not model.head.weight.is_contiguous()
    assert not torch.equal(model.stem.frequencies, model.stem.frequencies.half().float())


def test_the_probes_gradient_is_its_input():
    _, model, batch = built("probe")
    model(batch.inputs).backward()
    for name, product in model.items():
        assert torch.equal(product.weight.grad, batch.inputs[name].mean(0))


def loss_by_the_package(model, ids, labels):
    def linear(layer, hidden):
        return U.linear(hidden, layer.weight, layer.bias)

    def norm(layer, hidden):
        return U.layer_norm(hidden, layer.normalized_shape, layer.weight, layer.bias)

    positions = torch.arange(ids.shape[1]).expand_as(ids)
    hidden = U.add(
        U.embedding(ids, model.tokens.weight), U.embedding(positions, model.positions.weight)
    )
    for block in model.blocks:

        def attend(hidden, block=block):
            qkv = linear(block.qkv, norm(block.attention_norm, hidden))
            heads = qkv.reshape(*ids.shape, 3, gpt.TINY.heads, -1).permute(2, 0, 3, 1, 4)
            mixed = U.scaled_dot_product_attention(*heads, is_causal=True)
            return linear(block.project, mixed.transpose(1, 2).reshape(hidden.shape))

        def mix(hidden, block=block):
            return linear(block.down, U.gelu(linear(block.up, norm(block.mlp_norm, hidden))))

        for branch in (attend, mix):
            hidden = U.residual_apply(branch, hidden, unit_scaled.RESIDUAL_RATIO)
    logits = U.linear_readout(norm(model.norm, hidden), model.head.weight, model.head.bias)
    return U.cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_the_unit_scaled_gpt_equals_the_unit_scaling_package():
    _, model, batch = built("gpt_unit", micro_batch=3)
    parameters = list(model.double().parameters())
    ours = model(batch.inputs)
    theirs = loss_by_the_package(model, batch.inputs["input_ids"], batch.inputs["labels"])
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)
    gradients = [torch.autograd.grad(loss, parameters) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)
