"""The pieces of torch's own operators, which are cut when they are large."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from truestep.capture.pieces import operators
from truestep.capture.pieces.context import Host
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.patches import following
from truestep.capture.pieces.piece import Place
from truestep.capture.tape import fused
from truestep.engine.checks.backward.judge import PieceJudge

ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"
HEADS = [(3, 8, 40, 8), (3, 2, 40, 8), (3, 2, 40, 8)]


def attention(*shape, **how):
    def call(*inputs):
        mask = torch.randn(shape, dtype=inputs[0].dtype) if shape else None
        return F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True, **how)

    return call


def normalized(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


# The operator that is named, a call of it, and the shapes of its inputs.
CALLS = [
    ("aten.addmm", F.linear, [(70, 50), (60, 50), (60,)]),
    ("aten.bmm", torch.bmm, [(9, 20, 30), (9, 30, 20)]),
    ("aten.mul", torch.mul, [(9, 20, 30), (20, 1)]),
    ("aten.convolution", F.conv2d, [(9, 20, 6, 6), (16, 20, 3, 3), (16,)]),
    ("aten.native_batch_norm", normalized, [(9, 20, 6, 6), (20,), (20,)]),
    ("aten.nll_loss_forward", lambda x: F.nll_loss(x, torch.arange(90) % 30), [(90, 30)]),
    ("aten.embedding", lambda table: F.embedding(torch.arange(90) % 7, table), [(30, 90)]),
    (ATTENTION, attention(is_causal=True), HEADS),
    (ATTENTION, attention(40, 40), HEADS),
    (ATTENTION, attention(3, 1, 1, 40), HEADS),
    (ATTENTION, attention(1, 8, 40, 40), HEADS),
]


class WrongDevice(TorchDispatchMode):
    """Every kernel of the backward pass is too large by a factor. A replay does not pass here."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            func.is_view
            or torch._C._current_graph_task_id() == -1
            or self.follower.thread.is_paused
        ):
            return result
        return tree_map_only(torch.Tensor, lambda own: own * self.factor, result)


def judged(call, shapes, dtype, factor):
    torch.manual_seed(0)
    judge, device = PieceJudge(1 << 30, lambda: 1), WrongDevice(factor)
    device.follower = Follower(Host(judge, lambda _: None, Place, 1 << 30))
    with device, following(device.follower):
        result = call(*(torch.randn(shape).to(dtype).requires_grad_() for shape in shapes))
        result.backward(torch.randn_like(result))
    return judge.take()


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.05)])
@pytest.mark.parametrize(("name", "call", "shapes"), CALLS)
def test_a_cut_call_still_shows_each_gradient(monkeypatch, name, call, shapes, dtype, factor):
    monkeypatch.setattr(operators, "_MOST_BYTES", 2000)
    kept, real = [], PieceJudge.piece
    monkeypatch.setattr(
        PieceJudge, "piece", lambda judge, piece: (kept.append(piece), real(judge, piece))
    )
    sound = judged(call, shapes, dtype, 1.0)
    assert (sound.verdict.findings, name in sound.judged["replayed"]) == ([], True)
    assert min(piece.inputs["input 0"].numel() for piece in kept) < torch.Size(shapes[0]).numel()
    assert name in {f.tensor for f in judged(call, shapes, dtype, factor).verdict.findings}


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_bias": torch.randn(1, 4, 9, 9)}])
def test_attention_in_chunks_is_attention(monkeypatch, options):
    monkeypatch.setattr(fused, "_MOST_SCORES", 150)
    inputs = [torch.randn(2, n, 9, 4, dtype=torch.float64, requires_grad=True) for n in (4, 2, 2)]
    mask = options.get("attn_bias")
    right = F.scaled_dot_product_attention(
        *inputs, mask if mask is None else mask.double(), is_causal=mask is None, enable_gqa=True
    )
    options, seed = {"is_causal": False, **options}, torch.randn_like(right)
    (found,) = fused.ON_DEVICES["aten._scaled_dot_product_efficient_attention"](*inputs, **options)
    backward = fused.ON_DEVICES["aten._scaled_dot_product_efficient_attention_backward"]
    gradients = torch.autograd.grad(right, inputs, seed)
    torch.testing.assert_close(found, right)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, seed), gradients)
    torch.testing.assert_close(
        backward(*inputs, grad_out_=seed, out=right, **options)[:3], gradients
    )
