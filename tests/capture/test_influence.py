"""The probe of influence finds each kind of leak with its module, and leaves healthy models be."""

import pytest
import torch
from leaky_models import (
    LENGTH,
    Attention,
    Capacity,
    ChunkedScan,
    Classifier,
    Convolution,
    Fourier,
    Model,
    Norm,
    Recurrence,
    Remembering,
    SharedScale,
    Translator,
    batch,
)

from truestep.capture.meaning.influence import probe
from truestep.capture.pieces.setting import Conditions
from truestep.errors import Unsupported


def probed(build, kind="next", rows=4, dtype=torch.float32):
    torch.manual_seed(0)
    model, inputs, draws = build().to(dtype), batch(kind, rows), Conditions(())

    def call():
        with draws.restored():
            return model(**inputs)

    return probe(model, call, inputs)


def said(found):
    """Such as `sees_later:first`, with `?` before a warning and `~` before a note."""
    marks = ("~" if own.excuse else "" if own.is_failure else "?" for own in found.leaks)
    findings = (leak.finding("model") for leak in found.leaks)
    return " ".join(f"{mark}{own.kind}:{own.module}" for mark, own in zip(marks, findings))


def both_ways():
    return Model(Attention(LENGTH), LENGTH)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    ("healthy", "leaky", "module"),
    [
        (Attention, lambda: Attention(1), "second"),
        (Fourier, lambda: Attention(LENGTH), "second"),
        (Convolution, lambda: Convolution(1), "second.conv"),
        (Recurrence, lambda: Recurrence(both=True), "second.gru"),
        (ChunkedScan, lambda: ChunkedScan(own_too=True), "second"),
    ],
)
def test_a_layer_that_shows_a_prediction_its_target_is_named(healthy, leaky, module, rows, dtype):
    assert said(probed(lambda: Model(healthy()), "next", rows, dtype)) == ""
    assert said(probed(lambda: Model(leaky()), "next", rows, dtype)) == f"sees_its_target:{module}"


@pytest.mark.parametrize(
    ("build", "kind", "expected"),
    [
        (lambda: Translator(True), "next", ""),
        (lambda: Translator(False), "next", "sees_its_target:body.decoder.layers.0.self_attn"),
        (lambda: Model(Attention()), "unshifted", "sees_its_target:tokens"),
        (both_ways, "unshifted", "?sees_its_target:tokens"),
        (both_ways, "masked_and_padded", ""),
        (lambda: Model(Convolution(1), LENGTH), "masked_and_padded", "?sees_padding:second.conv"),
        (lambda: Model(Attention()), "padded", ""),
        (lambda: Model(Attention(heeds=False)), "padded", "?sees_padding:second"),
        (lambda: Model(Attention()), "packed", ""),
        (lambda: Model(Attention(heeds=False)), "packed", "sees_documents:second"),
        (lambda: Model(Recurrence()), "packed", "sees_documents:second.gru"),
        (lambda: Model(Recurrence(batch_first=False)), "next", "?sees_rows:second.gru"),
        (lambda: Classifier(Recurrence(both=True)), "masked", ""),
        (lambda: Classifier(Recurrence(batch_first=False)), "masked", "?sees_rows:second.gru"),
        (lambda: Classifier(Attention()), "masked_and_padded", "?sees_padding:model"),
        (lambda: Model(Norm()), "next", ""),
    ],
)
def test_what_a_prediction_may_see_follows_from_its_inputs(build, kind, expected):
    found = probed(build, kind)
    assert (said(found), bool(found.asked)) == (expected, True)


@pytest.mark.parametrize("layer", [Capacity, SharedScale])
def test_tokens_that_compete_for_an_expert_or_a_scale_are_only_stated(layer):
    found = probed(lambda: Model(layer()), rows=1)
    assert found.leaks
    assert all(leak.excuse for leak in found.leaks)


def test_a_model_with_a_memory_of_its_own_is_not_accused():
    with pytest.raises(Unsupported, match="other results each time"):
        probed(lambda: Model(Remembering()))


@pytest.mark.parametrize("kind", ["next", "padded", "packed"])
def test_a_healthy_model_takes_two_passes_and_shows_one_row(kind):
    found = probed(lambda: Model(Attention()), kind)
    (sight,) = found.sights
    assert found.passes == 2
    assert set(sight.changed) <= set(sight.moved)
    assert sight.still
